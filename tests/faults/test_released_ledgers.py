"""Private fleets that a release recorded: what they have spent stays spent."""

import numpy as np
import pytest

from fedmocha.core.messages import Order, Query, Reply, Setup
from fedmocha.core.privacy import CENTRE, STEPS
from fixtures.fleets import NAMES
from fixtures.resumed import Resumed, append_later_rows, label_of, recorded, stored, unpack

# A batch's noisy count has a deviation of 0.7 under the recorded budget.
COUNT_NOISE = 6


@pytest.fixture(params=recorded("fleets/private*.zip"), ids=label_of)
def folder(request, tmp_path):
    return unpack(request.param, tmp_path / "fleet")


def ledger_in(folder, name):
    """The open batch's number, and the bytes that were sent at each of its steps."""
    values, arrays = stored(folder / name / "ledger.npz")
    steps = [int(key.removeprefix("sent.")) for key in arrays if key.startswith("sent.")]
    return values["number"], {step: arrays[f"sent.{step}"].tobytes() for step in steps}


def releases(fleet, name):
    found = [reply.release for reply in fleet.sent(Reply, name)]
    return [each for each in found if each.step >= 0]


def next_batch(fleet, number):
    """Open one more batch and train on it. Returns each device's noisy count of its rows."""
    fleet.said.clear()
    fleet.post(fleet.coordinator.retrain(fleet.now))
    fleet.run()
    counts = []
    for name in NAMES:
        assert {each.batch for each in releases(fleet, name)} == {number}
        counts += {each.values[0] for each in releases(fleet, name) if each.step == CENTRE}
    return counts


def test_a_step_that_is_asked_for_again_gets_the_recorded_bytes(folder):
    ledgers = {name: ledger_in(folder, name) for name in NAMES}
    fleet = Resumed(folder)
    setup = next(each for each in fleet.unread["d0"] if isinstance(each, Setup))
    fleet.deliver()
    for name, (batch, sent) in ledgers.items():
        assert CENTRE in sent
        for step, values in sent.items():
            query = Query(batch, step, None, np.empty(0, np.float32))
            order = Order.carrying(step + 1, setup.key, 1.0, query=query)
            [reply] = fleet.agents[name].receive(order, None)
            assert (reply.release.batch, reply.release.step) == (batch, step)
            assert reply.release.values.tobytes() == values


def test_resuming_spends_only_the_steps_that_were_left(folder):
    ledgers = {name: ledger_in(folder, name) for name in NAMES}
    fleet = Resumed(folder)
    assert fleet.run().converged and not fleet.goodbyes
    for name, (batch, recorded_steps) in ledgers.items():
        sent = dict(recorded_steps)
        for each in releases(fleet, name):
            assert each.batch == batch and each.spent <= 1
            assert sent.setdefault(each.step, each.values.tobytes()) == each.values.tobytes()
        assert sorted(sent) == list(range(STEPS))
        if len(recorded_steps) < STEPS:
            # The order that was on its way at the stop is asked again, and the sum goes on.
            assert releases(fleet, name)[0].step == len(recorded_steps) - 1
            assert releases(fleet, name)[-1].spent == pytest.approx(1)


def test_no_recorded_row_is_spent_again(folder):
    batch, _ = ledger_in(folder, "d0")
    fleet = Resumed(folder)
    assert fleet.run().converged
    assert next_batch(fleet, batch + 1) == pytest.approx([0, 0], abs=COUNT_NOISE)


def test_later_rows_and_no_others_go_into_the_next_batch(folder):
    batch, _ = ledger_in(folder, "d0")
    windows = stored(folder / "d0" / "ledger.npz")[0]["window"]
    # They arrive before the open batch has ended, and must stay out of it.
    append_later_rows(folder)
    fleet = Resumed(folder)
    assert fleet.run().converged
    later = 16 if windows else 20
    assert next_batch(fleet, batch + 1) == pytest.approx([later, later], abs=COUNT_NOISE)
    assert fleet.coordinator.converged

    fleet.restart_devices()
    fleet.run()
    assert next_batch(fleet, batch + 2) == pytest.approx([0, 0], abs=COUNT_NOISE)

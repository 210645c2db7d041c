"""Private fleets that a release recorded: what they have spent stays spent."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from fedmocha.methods.private.budget import CENTRE, FIRST_GRADIENT, STEPS
from fedmocha.methods.private.frames import first_frame
from fedmocha.methods.private.messages import Query
from fedmocha.protocol.messages import FitResult, Setup
from fixtures.fleets import NAMES
from fixtures.resumed import Resumed, append_later_rows, label_of, recorded, stored, unpack
from support.private import request_for

# Under the recorded budget, a noisy count of rows has a deviation below 1.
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
    found = [reply.payload for reply in fleet.sent(FitResult, name)]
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


def configured(folder):
    """The fleet, before any order has been given, and the key of its stage."""
    fleet = Resumed(folder)
    fleet.deliver()
    return fleet, next(each for _, each in fleet.posted if isinstance(each, Setup)).key


IDS = count(1)


def ask(fleet, name, stage, query):
    [reply] = fleet.agents[name].receive(request_for(query, next(IDS), stage), None)
    return reply.payload


def test_a_step_that_is_asked_for_again_gets_the_recorded_bytes(folder):
    ledgers = {name: ledger_in(folder, name) for name in NAMES}
    fleet, stage = configured(folder)
    for name, (batch, sent) in ledgers.items():
        assert CENTRE in sent
        for step, values in sent.items():
            found = ask(fleet, name, stage, Query(batch, step, None, np.empty(0, np.float32)))
            assert (found.batch, found.step, found.values.tobytes()) == (batch, step, values)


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


@pytest.mark.parametrize("archive", recorded("fleets/private*.mid-*.zip"), ids=label_of)
def test_an_open_batch_keeps_its_rows_and_takes_no_later_ones(archive, tmp_path):
    folder = unpack(archive, tmp_path / "fleet")
    values, arrays = stored(folder / "d0" / "ledger.npz")
    append_later_rows(folder)
    fleet, stage = configured(folder)
    # The frame shrinks the inputs to nothing, so a row pulls on the intercept alone, by at most 1.
    # Under a large intercept only one class pulls, and so the two sums count all of the rows.
    size, pulls = arrays[f"sent.{FIRST_GRADIENT}"].size, []
    frame = replace(first_frame(size - 1, 1.0), scale=np.full(size - 1, 1e9, np.float32))
    for step, intercept in ((STEPS - 2, -100), (STEPS - 1, 100)):
        w = np.append(np.zeros(size - 1), intercept).astype(np.float32)
        pulls.append(ask(fleet, "d0", stage, Query(values["number"], step, frame, w)).values)
    assert pulls[0][-1] - pulls[1][-1] == pytest.approx(len(arrays["batch"]), abs=COUNT_NOISE)


def test_no_recorded_row_is_spent_again(folder):
    batch, _ = ledger_in(folder, "d0")
    fleet = Resumed(folder)
    assert fleet.run().converged
    assert next_batch(fleet, batch + 1) == pytest.approx([0, 0], abs=COUNT_NOISE)


def test_later_rows_and_no_others_go_into_the_next_batch(folder):
    batch, _ = ledger_in(folder, "d0")
    windows = stored(folder / "d0" / "ledger.npz")[0]["window"]
    append_later_rows(folder)
    fleet = Resumed(folder)
    assert fleet.run().converged
    later = 16 if windows else 20
    assert next_batch(fleet, batch + 1) == pytest.approx([later, later], abs=COUNT_NOISE)
    assert fleet.coordinator.converged

    fleet.restart_devices()
    fleet.run()
    assert next_batch(fleet, batch + 2) == pytest.approx([0, 0], abs=COUNT_NOISE)

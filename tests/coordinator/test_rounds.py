"""The round logic, as transcripts of what devices do and what must follow."""

from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.checkpoint import job_changes
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.strategy import Strategy
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.dual.strategy import DualStrategy
from fedmocha.methods.registry import METHODS
from fedmocha.simulation.fleet import check_start, simulate
from fedmocha.simulation.world import NETWORKS, World
from fedmocha.tables.fleet import from_arrays
from support.objectives import optimum
from support.planted import random_fleet
from support.tabletop import TIMING, Tabletop

JOB = Job(loss="hinge", regularizer="mean", lam=0.1, ridge=0.01, scale="none", tol=1e-5)


@pytest.fixture
def fleet():
    return random_fleet(4, 3, "hinge")


def without(fleet, name):
    return {other: table for other, table in fleet.items() if other != name}


def assert_optimal(coordinator, fleet):
    assert coordinator.converged and set(coordinator.training.model().devices) == set(fleet)
    assert coordinator.primal == pytest.approx(optimum(fleet, JOB), rel=2e-5)


def test_rounds_take_no_longer_than_the_replies(fleet):
    top = Tabletop(fleet, JOB)
    assert_optimal(top.run(), fleet)
    assert top.now == 0 and top.coordinator.wake_at == float("inf")


def test_a_frozen_device_costs_the_others_one_deadline_and_resumes(fleet):
    top = Tabletop(fleet, JOB)
    top.rounds(2)
    top.frozen.add("d0")
    coordinator = top.rounds(4)
    assert top.now == TIMING.shortest_deadline
    assert coordinator.result()["missing"] == ["d0"] and not coordinator.converged
    top.frozen.clear()
    assert_optimal(top.run(), fleet)


def test_a_round_that_nobody_answers_closes_at_its_deadline(fleet):
    top = Tabletop(fleet, replace(JOB, deadline=2.0))
    top.rounds(1)
    top.frozen.update(fleet)
    top.rounds(2)
    assert top.now == 2
    top.rounds(99)
    assert top.now == 2 + 99 * TIMING.resend_after, "a round is opened only to ask somebody"
    assert {device.status for device in top.coordinator.devices.values()} == {"enrolled"}


def test_the_others_are_certified_without_a_device_that_never_returns(fleet):
    top = Tabletop(fleet, JOB)
    top.rounds(2)
    top.frozen.add("d0")
    coordinator = top.run(lambda: top.coordinator.phase == "finished")
    assert_optimal(coordinator, without(fleet, "d0"))
    assert coordinator.result()["missing"] == ["d0"] and coordinator.exit_status == 3
    assert "d0" in coordinator.model().devices
    assert coordinator.round < 200, "those present should rest while they wait"
    top.frozen.clear()
    assert_optimal(top.run(), fleet)
    assert coordinator.exit_status == 0


def test_a_late_joiner_has_a_model_before_its_first_round(fleet):
    top = Tabletop(without(fleet, "d3"), JOB)
    finished = top.run().round
    top.join("d3", fleet["d3"])
    top.deliver()
    assert top.agents["d3"].model is not None and top.coordinator.round == finished
    assert_optimal(top.run(), fleet)


def test_changed_rows_void_the_gap_until_the_new_optimum_is_proven(fleet):
    top = Tabletop(fleet, JOB)
    coordinator = top.run()
    fleet["d1"] = fleet["d1"].take(slice(0, 7))
    top.say("d1", top.agents["d1"].replace_table(fleet["d1"]))
    top.run(lambda: coordinator.devices["d1"].rows == 7)
    assert coordinator.gap is None and coordinator.phase == "training"
    assert_optimal(top.run(), fleet)


def test_leaving_a_device_out_erases_its_vectors(fleet):
    top = Tabletop(fleet, JOB)
    coordinator = top.run()
    own = coordinator.training.strategy.optimizer.problems[0].v[2, 0]
    top.post(coordinator.leave_out("d2", top.now))
    assert not any((array == own).any() for array in coordinator.snapshot().arrays.values())
    assert_optimal(top.run(), without(fleet, "d2"))
    assert coordinator.exit_status == 0


def spoil(field, change):
    return lambda reply: setattr(reply.payload, field, change(getattr(reply.payload, field)))


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (spoil("delta_v", lambda v: v * np.nan), "NaN"),
        (spoil("delta_v", lambda v: v + np.inf), "infinity"),
        (spoil("delta_v", lambda v: v[:, 1:]), "3 values, not 4"),
        (spoil("delta_v", lambda v: v + 30), "implausibly large"),
        (spoil("dual", lambda dual: dual + 1e3), "implausibly large"),
        (spoil("loss", lambda loss: loss[:0]), "wrong number"),
    ],
)
def test_a_bad_update_is_rejected_and_harms_nobody(fleet, tamper, reason):
    top = Tabletop(fleet, JOB)
    top.tamper["d0"] = tamper
    coordinator = top.run(lambda: top.coordinator.phase == "finished")
    assert reason in coordinator.devices["d0"].last_error
    assert_optimal(coordinator, without(fleet, "d0"))


def test_a_device_with_other_columns_is_refused(fleet):
    top = Tabletop(fleet, JOB)
    top.run()
    top.join("odd", random_fleet(1, 4, "hinge")["d0"])
    assert_optimal(top.run(), fleet)
    assert "x3" in top.goodbyes["odd"].reason and top.goodbyes["odd"].exit_status == 2


def test_stopping_short_keeps_the_best_model_and_a_tighter_limit_goes_on_from_it(fleet):
    short = replace(JOB, max_rounds=3)
    coordinator = Tabletop(fleet, short).run()
    assert (coordinator.round, coordinator.exit_status) == (3, 3)
    model = coordinator.model()
    assert optimum(fleet, JOB, model.weights[:, 0]) == pytest.approx(coordinator.primal, rel=1e-6)
    saved = coordinator.snapshot()
    assert job_changes(saved, JOB) == ["max-rounds: 3 -> unset"]
    assert Coordinator(METHODS, JOB, 4, TIMING, 2, saved).round == 3
    assert Coordinator(METHODS, replace(JOB, lam=1.0), 4, TIMING, 2, saved).phase == "waiting"


def test_the_deadline_follows_the_typical_device_and_the_slowest_still_counts():
    fleet = random_fleet(9, 3, "hinge")
    world = World(link=NETWORKS["lte"], links={"d0": replace(NETWORKS["3g"], round_trip=3.0)})
    coordinator = simulate(fleet, JOB, world)
    assert_optimal(coordinator, fleet)
    assert 0.07 < coordinator.deadline < 0.3 and not coordinator.devices["d0"].timing.punctual


@pytest.mark.parametrize(("at_work", "waits"), [(2, False), (3, True)])
def test_tuning_goes_on_without_a_few_devices_but_waits_for_most(at_work, waits):
    table = Tabletop(random_fleet(5, 3, "logistic", 40), Job())
    table.rounds(2)
    # They take up their orders, and are so slow that a reply is not due yet.
    table.frozen = {f"d{t}" for t in range(at_work)}
    table.rounds(1)
    for name in table.frozen:
        device = table.coordinator.devices[name]
        device.timings["work_seconds"][device.number] = 10.0
    table.rounds(1)
    began = table.now
    assert table.rounds(2).activity == "tuning" and (table.now > began + 1) == waits


def test_a_device_that_takes_many_rounds_over_any_request_is_heard_at_last(fleet):
    world = World(drop=lambda name, round: (name, round) == ("d0", 1), slowdown={"d0": 1e8})
    assert simulate(fleet, replace(JOB, max_rounds=200), world).devices["d0"].timing.last_round


def test_one_result_of_a_stack_is_refused_and_the_others_count(fleet, monkeypatch):
    monkeypatch.setattr(DualStrategy, "validate_stack", Strategy.validate_stack)
    monkeypatch.setattr(DualStrategy, "validate", lambda _, row, *rest: "bad" if row == 1 else None)
    devices = simulate(fleet, replace(JOB, max_rounds=3)).devices.values()
    assert [each.timing.last_round for each in devices] == [3, None, 3, 3]
    assert [each.last_error for each in devices] == [None, "bad", None, None]


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [("payload", None, "its result was of another method"), ("request", 2**64 - 1, None)],
)
def test_a_round_with_no_valid_result_stays_open_until_its_deadline(fleet, field, value, reason):
    table = Tabletop(fleet, replace(JOB, deadline=4.0))
    table.tamper = dict.fromkeys(fleet, lambda result: setattr(result, field, value))
    coordinator = table.rounds(1)
    assert table.now == 4.0 and coordinator.model() is None
    assert {each.last_error for each in coordinator.devices.values()} == {reason}


def test_a_simulation_repeats_exactly_from_its_seed(fleet):
    world = World(drop=0.3, variability=0.9, speed=1e5)
    first, again, other = (simulate(fleet, replace(JOB, seed=s), world).result() for s in (1, 1, 2))
    assert first == again and first["seconds"] != other["seconds"]


def test_rows_that_could_not_start_a_job_are_found_out_without_training():
    fleet = from_arrays(np.arange(40.0).reshape(20, 2) % 7, [0, 1] * 10, [0] * 10 + [1] * 10)
    check_start(fleet, Job())
    with pytest.raises(InputError, match="no training row has the label 'absent'"):
        check_start(fleet, Job(positive="absent"))

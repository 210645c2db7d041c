"""Fleets whose devices are never online together, on a virtual clock."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.methods.trees import strategy as trees
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import Sleep, World
from fedmocha.tables.pieces import joined
from support import forests, private
from support.objectives import optimum
from support.planted import random_fleet
from support.tabletop import Tabletop
from support.visitors import DAY, Visitors

GIVEN = Job(loss="squared", regularizer="mean", lam=0.1, ridge=0.01, scale="none", tol=1e-5)
ENDLESS = replace(GIVEN, tol=1e-15, max_passes=0.05)


def split_fleet(devices=6, rows=40, loss="squared"):
    """Rows to train on, and many more of the same devices."""
    whole = random_fleet(devices, 5, loss, rows=rows + 600)
    parts = slice(rows), slice(rows, None)
    return [{name: table.take(part) for name, table in whole.items()} for part in parts]


def error(model_of, tests):
    return np.mean([forests.error_of(model_of(name), tests[name], name) for name in tests])


def held(fleet):
    return lambda name: fleet.agents[name].model


def status_of(fleet):
    return Views(fleet.coordinator.run).status(limit=100)


@pytest.fixture
def tables():
    return split_fleet()[0]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"regularizer": "covariance"},
        {"loss": "hinge", "tol": 1e-3},
        {"regularizer": "global", "ridge": None, "tol": 1e-3},
        {"method": "mocha", "tol": 1e-3},
    ],
    ids=str,
)
def test_visitors_prove_the_optimum_and_hold_its_models(changes):
    job = replace(GIVEN, **changes)
    tables = split_fleet(loss=job.loss)[0]
    fleet = Visitors(tables, job)
    coordinator = fleet.finish(20)
    weights = np.array([fleet.agents[name].model.weights[0, 0] for name in tables])
    least = optimum(tables, job)
    assert optimum(tables, job, weights) <= least * (1 + 1.1 * job.tol)
    assert coordinator.dual <= least * (1 + 1e-6)
    assert fleet.longest_visit == 0, "no visitor waits for anything"


def test_one_that_comes_too_early_says_what_it_has_and_leaves(tables):
    fleet = Visitors(tables, GIVEN)
    assert "1 of 6 devices have joined" in fleet.visit("d0")
    assert "2 of 6" in fleet.visit("d1") and "2 of 6" in fleet.visit("d0")
    assert fleet.agents["d0"].model is None and len(fleet.coordinator.members.summaries) == 2


@pytest.mark.parametrize("continual", [True, False])
def test_tuning_is_by_the_fleet_and_devices_have_a_model_meanwhile(continual):
    tables, tests = split_fleet()
    always_on = simulate(tables, Job()).model()
    fleet = Visitors(tables, Job(), continual=continual)
    fleet.days(1)
    assert not fleet.coordinator.trials, "the last to join has tuned alone"
    fleet.days(2)
    assert fleet.coordinator.activity == "tuning"
    assert error(held(fleet), tests) < 1.1 * error(lambda _: always_on, tests)
    assert fleet.finish(17).run().validated.devices == len(tables)
    assert error(held(fleet), tests) < 1.03 * error(lambda _: always_on, tests)


@pytest.mark.parametrize("kind", ["linear", "private"])
def test_a_coordinator_that_restarts_twice_a_day_gets_there_too(kind, tables):
    job = Job()
    if kind == "private":
        job, tables = Job(epsilon=4.0), private_fleet()
    fleet = Visitors(tables, job)
    fleet.days(1)
    fleet.finish(30, before_each=lambda name: name in ("d0", "d3") and fleet.restart_coordinator())


def test_a_comparison_has_every_device(tables):
    fleet = Visitors(tables, Job(compare=True))
    result = fleet.finish(50).result()
    assert result["verdict"]["devices"] == len(tables) and not result["missing"]
    wanted = simulate(tables, Job(compare=True)).result()["comparison"]
    for name, scores in result["comparison"].items():
        assert scores["test_error"] == pytest.approx(wanted[name]["test_error"], rel=0.1)


@pytest.mark.parametrize("model", ["trees", "auto"])
def test_trees_grow_in_turns(model, monkeypatch):
    monkeypatch.setattr(trees, "MOST_TUNED_TREES", 200)
    tables, tests = forests.fleet_for("several", 6), forests.fleet_for("several", 6, seed=1)
    fleet = Visitors(tables, Job(model=model))
    coordinator = fleet.finish(25)
    assert error(held(fleet), tests) < 0.06 and fleet.longest_visit == 0
    for name, table in tables.items():
        assert np.array_equal(fleet.agents[name].model.leaves, coordinator.model().leaves)
        forests.assert_own_values(coordinator.model(), table, name)


def private_fleet():
    return {f"d{t}": private.declared("two", *private.draw("two", 300, t)) for t in range(6)}


def test_a_private_fleet_misses_no_step_and_spends_no_more():
    fleet = Visitors(private_fleet(), Job(epsilon=4.0))
    fleet.days(25)
    privacy = fleet.coordinator.result()["privacy"]
    assert fleet.coordinator.converged and not privacy["missed"] and fleet.longest_visit == 0
    for name, agent in fleet.agents.items():
        assert agent.holder.account.ledger.spent == pytest.approx(1)
        assert privacy["devices"][name]["epsilon_spent"] <= 4.0 + 1e-9
        x, y = private.draw("two", 1000, 99)
        assert np.mean((agent.model.scores(private.declared("two", x, y), name)[0] > 0) != y) < 0.1


def test_private_steps_do_not_wait_for_one_that_is_slower():
    fleet = Visitors(private_fleet(), Job(epsilon=4.0))
    fleet.days(2)
    quick = list(fleet.tables)[1:]
    fleet.days(5, quick)
    assert fleet.coordinator.training.strategy.state()["step"] >= 5


def test_rows_that_grow_each_day_are_learned_and_tuned_for_again():
    tables, later = split_fleet(rows=30)
    fleet, tests = Visitors(tables, Job()), {n: t.take(slice(300, None)) for n, t in later.items()}

    def grow(name):
        start = len(fleet.tables[name]) - 30
        fleet.tables[name] = joined([fleet.tables[name], later[name].take(slice(start, start + 6))])

    fleet.days(40, before_each=grow)
    coordinator = fleet.coordinator
    assert coordinator.monitor.agreements >= 1
    best = simulate(fleet.tables, Job()).model()
    assert error(held(fleet), tests) < 1.05 * error(lambda _: best, tests)
    fleet.finish(25)
    assert "replaced the old" in coordinator.monitor.outcome
    for name, table in fleet.tables.items():
        assert coordinator.devices[name].rows == len(table)


def test_retraining_is_judged_by_most_of_the_fleet(tables):
    fleet = Visitors(tables, Job())
    coordinator = fleet.finish(20)
    before = {name: agent.model for name, agent in fleet.agents.items()}
    fleet.post(coordinator.retrain(fleet.now))
    assert coordinator.activity == "tuning"
    fleet.days(3)
    assert all(np.array_equal(fleet.agents[n].model.weights, m.weights) for n, m in before.items())
    fleet.finish(20)
    rows = int(coordinator.monitor.outcome.split(" on ")[-1].split()[0])
    assert rows >= 4 * 40 and set(coordinator.model().devices) == set(tables)


def test_a_few_sleepers_do_not_keep_the_others_from_their_proof(tables):
    fleet = Visitors(tables, replace(GIVEN, lam=None, ridge=None, tol=1e-3))
    for name in ("d0", "d1", "d2", "d3"):
        fleet.connect(name)
    fleet.deliver()
    fleet.finish(12, ["d4", "d5"])
    assert fleet.longest_visit == 0


def test_nothing_spins_while_a_device_is_away(tables):
    top = Tabletop(tables, GIVEN, Timing(), continual=True)
    top.rounds(2)
    top.frozen.add("d0")
    top.coordinator.disconnected("d0", top.now)
    coordinator = top.run()
    assert top.now < 1 and coordinator.round < 40 and coordinator.wake_at >= 7 * DAY
    assert all(top.agents[name].model for name in tables if name != "d0")
    for name in tables:
        coordinator.disconnected(name, top.now)
    rounds = coordinator.round
    assert top.run().round == rounds and coordinator.wake_at == math.inf


def test_a_wake_costs_a_few_rounds_and_none_once_it_has_converged(tables):
    fleet = Visitors(tables, GIVEN)
    fleet.days(3)
    assert max(fleet.results().values()) <= 3 * 4
    rounds = fleet.finish(20).round
    fleet.days(3)
    assert fleet.coordinator.round == rounds


def test_status_tells_asleep_from_overdue(tables):
    fleet = Visitors(tables, ENDLESS)
    fleet.days(5)
    status = status_of(fleet)
    assert status.states == {"asleep": 6} and status.health.level == "good"
    assert status.progress.headline == "Training in turns" and status.laps >= 4
    assert f"{status.heard_devices} of 6 devices have been heard from" in status.progress.detail
    assert not fleet.coordinator.result()["missing"]
    fleet.days(3, list(tables)[1:])
    status = status_of(fleet)
    assert status.states == {"overdue": 1, "asleep": 5} and status.devices[0].name == "d0"
    assert "usually back within 24 h" in status.devices[0].reason
    assert status.progress.headline == "Training in turns"


@pytest.mark.parametrize(
    ("days_of_rhythm", "forget_after", "days"), [(5, None, 5), (2, None, 7), (5, 2.5 * DAY, 2)]
)
def test_a_device_is_set_aside_when_long_overdue(tables, days_of_rhythm, forget_after, days):
    fleet = Visitors(tables, ENDLESS, Timing(forget_after=forget_after))
    fleet.days(days_of_rhythm)
    device, others = fleet.coordinator.devices["d5"], list(tables)[:5]
    took = fleet.days(10, others, until=lambda: device.status == "forgotten")
    assert days <= took <= days + 1 and "d5" in fleet.coordinator.model().devices
    fleet.days(1)
    assert device.status == "enrolled"


def test_an_outage_is_no_devices_fault(tables):
    fleet = Visitors(tables, ENDLESS)
    fleet.days(5)
    fleet.wait(30 * DAY)
    assert status_of(fleet).states == {"overdue": 6}
    fleet.visit("d0")
    assert {device.status for device in fleet.coordinator.devices.values()} == {"enrolled"}


def test_a_simulation_that_is_cut_short_ends_with_the_models_that_devices_hold():
    tables, tests = split_fleet()
    always_on = simulate(tables, Job()).model()
    done = simulate(tables, Job(), World(sleep=Sleep(120, DAY, periods=3)))
    assert done.activity == "tuning" and 3 * DAY > done.seconds > DAY
    assert error(lambda _: done.model(), tests) < 1.1 * error(lambda _: always_on, tests)
    done = simulate(tables, Job(), World(sleep=Sleep(120, DAY)))
    assert done.converged and all(map(done.training.has_scored, done.devices.values()))


def test_visitors_have_no_rounds_while_only_an_absent_one_could_move_the_fleet(tables):
    fleet, others = Visitors(tables, Job(lam=0.01)), list(tables)[1:]
    fleet.days(2)
    for _ in range(15):
        for name in others:
            fleet.visit(name)
    rounds = fleet.coordinator.round
    fleet.days(3, others)
    assert fleet.coordinator.round == rounds and not fleet.coordinator.converged
    assert "it needs 'd0' back" in status_of(fleet).progress.detail
    assert {device.status for device in fleet.coordinator.devices.values()} == {"enrolled"}
    fleet.finish(10)


def test_a_given_limit_holds_between_visits_that_follow_each_other_closely(tables):
    fleet = Visitors(tables, ENDLESS, Timing(forget_after=20.0))
    for name in [*tables, *list(tables)[1:] * 6]:
        fleet.wait(1)
        fleet.visit(name)
    assert [n for n, d in fleet.coordinator.devices.items() if d.status == "forgotten"] == ["d0"]


@pytest.mark.parametrize("rounds_together", range(1, 13))
def test_a_sliver_of_work_that_moves_nothing_is_no_reason_to_rest(rounds_together):
    """Under the hinge, most rows have nothing to say, and each round here visits one."""
    job = Job(loss="hinge", lam=1e-6, method="mocha", max_passes=0.001, tol=1e-15)
    top = Tabletop(random_fleet(2, 4, "hinge", rows=40), job)
    top.rounds(rounds_together)
    top.frozen.add("d1")
    since = top.now
    top.rounds(60)
    assert top.now - since < 15

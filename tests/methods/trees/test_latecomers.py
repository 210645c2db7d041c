"""A device that had no say in the forest, and needs another one."""

from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.machine import Coordinator
from fedmocha.core.errors import EXIT_STOPPED_SHORT
from fedmocha.core.job import Job
from fedmocha.methods.registry import METHODS
from fedmocha.methods.trees import strategy
from fedmocha.protocol.messages import FitResult
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.chaos import as_stored
from support.forests import error_of, fleet_for, odd_table_for, table_for
from support.tabletop import TIMING, Tabletop

JOB = Job(model="trees")
PATIENT = replace(TIMING, forget_after=900.0)
RANDOM = np.random.default_rng


@pytest.fixture(autouse=True)
def small_forests(monkeypatch):
    monkeypatch.setattr(strategy, "MOST_TUNED_TREES", 160)


def assert_serves_all(done, kind, need):
    most, model = 0.55 if kind == "quantity" else 0.1, done.model()
    assert done.converged and done.exit_status == 0 and not done.result()["missing"]
    assert error_of(model, odd_table_for(kind, need, RANDOM(9), 400), "odd") < most
    assert error_of(model, table_for(kind, RANDOM(9), 400), "d0") < most


def finished_without_odd(kind="two", need="column", job=JOB):
    top = Tabletop(fleet_for(kind, 3), job, PATIENT)
    top.run()
    top.join("odd", odd_table_for(kind, need, RANDOM(5), 150))
    return top


def is_regrowing(top):
    return not top.coordinator.training.strategy.entered.any()


@pytest.mark.parametrize(
    ("kind", "need"), [("two", "column"), ("several", "range"), ("quantity", "column")]
)
def test_a_device_that_joins_late_is_served(kind, need):
    done = finished_without_odd(kind, need).run()
    assert_serves_all(done, kind, need)
    assert done.result()["trees"]["apart"] == ["odd"]


def test_a_frozen_device_holds_nobody_up_and_is_served_once_it_thaws():
    fleet = fleet_for("two", 3) | {"odd": odd_table_for("two", "column", RANDOM(5), 150)}
    top = Tabletop(fleet, JOB, PATIENT)
    top.deliver()
    top.frozen.add("odd")
    top.run(lambda: top.now > 15)
    assert top.agents["d0"].model and top.coordinator.result()["missing"] == ["odd"]
    top.frozen.clear()
    assert_serves_all(top.run(), "two", "column")


def test_a_slow_device_is_served():
    fleet = fleet_for("two", 3) | {"odd": odd_table_for("two", "range", RANDOM(5), 150)}
    world = World(speed=1e8, slowdown={"odd": 100})
    assert_serves_all(simulate(fleet, replace(JOB, test_fraction=0.25), world), "two", "range")


@pytest.mark.parametrize("others", [1, 3])
def test_a_device_whose_rows_take_another_meaning_is_served(others):
    fleet = fleet_for("two", others) | {"odd": table_for("two", RANDOM(5), 150)}
    top = Tabletop(fleet, JOB, continual=True)
    top.run()
    done = top.give({"odd": odd_table_for("two", "rule", RANDOM(6), 150)})
    assert_serves_all(done, "two", "rule")


@pytest.mark.parametrize("rounds", [1, 4, 9])
def test_a_restarted_coordinator_still_serves_it(rounds):
    top = finished_without_odd()
    saved = as_stored(top.rounds(rounds).snapshot())
    top.coordinator = Coordinator(METHODS, JOB, 3, PATIENT, 2, saved)
    assert top.coordinator.result()["missing"].count("odd") == 1
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])
    assert_serves_all(top.run(), "two", "column")


def test_a_device_that_never_comes_back_is_named_and_stalls_nothing():
    top = finished_without_odd()
    top.run(lambda: is_regrowing(top))
    top.frozen.add("odd")
    top.run(lambda: top.now > 600)
    assert top.coordinator.result()["missing"] == ["odd"]
    assert error_of(top.agents["d0"].model, table_for("two", RANDOM(9), 300), "d0") < 0.1
    done = top.run()
    assert done.converged and done.training.model().devices == ("d0", "d1", "d2")


@pytest.mark.parametrize("kind", ["two", "quantity"])
def test_noisy_labels_do_not_have_the_forest_grown_again(kind):
    top, random = Tabletop(fleet_for(kind, 3), JOB), RANDOM(5)
    before, table = top.run().model(), table_for(kind, random, 150)
    mixed = np.where(random.random(150) < 0.6, random.permutation(table.target), table.target)
    top.join("noisy", replace(table, target=mixed))
    assert top.run().converged and np.array_equal(top.coordinator.model().leaves, before.leaves)


def test_a_punctual_fleet_checks_nothing():
    top = Tabletop(fleet_for("two"), JOB)
    assert top.run().converged
    results = [each.payload for _, each in top.said if isinstance(each, FitResult)]
    final = [each for each in results if each.values]
    assert final and not any(each.validation.size for each in final)


def test_steady_arrivals_have_it_grown_ever_more_rarely_and_those_who_wait_are_named():
    top, forests = Tabletop(fleet_for("two", 8, 300, features=6), JOB), []
    top.run()
    for i in range(5):
        table = table_for("two", RANDOM(50 + i), 150, features=6)
        top.join(f"odd{i}", replace(table, numbers=np.roll(table.numbers, i + 1, axis=1)))
        done = top.run()
        forests.append(done.model().leaves.tobytes())
        assert done.converged and done.result()["missing"] == (["odd3"] if i == 3 else [])
    assert forests[2] == forests[3] and len(set(forests)) == 4


def test_with_too_few_rounds_to_grow_it_again_the_device_is_named():
    done = finished_without_odd(job=replace(JOB, max_rounds=60)).run()
    assert done.result()["missing"] == ["odd"] and done.exit_status == EXIT_STOPPED_SHORT
    assert "grown without 'odd'" in done.run().report.settings(done.result())


@pytest.mark.parametrize("errors", [[1.0], [np.nan, 0.0], [1.0, -1.0]])
def test_a_malformed_check_is_rejected(errors):
    top, errors = finished_without_odd(), np.array(errors, np.float32)
    top.tamper["odd"] = lambda x: setattr(x, "payload", replace(x.payload, errors=errors))
    done = top.rounds(6)
    assert "check" in done.devices["odd"].last_error and not is_regrowing(top)

"""The baselines of a comparison: of the model's own kind, on the same rows, on every device."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.methods.registry import METHODS
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import from_arrays
from support.chaos import as_stored
from support.tabletop import TIMING, Tabletop

COMPARED = {"compare": True, "test_fraction": 0.25}


def checkerboards(devices, rows, *, alike=False):
    """No line tells the classes apart. Each device has two columns of its own, unless `alike`."""
    random, owner = np.random.default_rng(0), np.arange(devices).repeat(rows)
    x = random.normal(size=(len(owner), 4))
    first, second = (np.zeros_like(owner), 1 + 0 * owner) if alike else (owner % 4, (owner + 1) % 4)
    every = np.arange(len(x))
    y = (x[every, first] > 0.3) ^ (x[every, second] > -0.3) ^ (random.random(len(x)) < 0.03)
    return x, y, owner


def test_trees_on_devices_that_share_nothing_are_no_better_than_trees_alone():
    x, y, owner = checkerboards(4, 600)
    job = Job(model="auto", folds=2, **COMPARED)

    done = simulate(from_arrays(x, y, owner), job, World.instant())

    result, ours = done.result(), done.result()["comparison"]["local"]["test_log_loss"]
    assert result["job"]["model"] == "trees" and result["verdict"]["outcome"] != "better"
    assert result["validation_error"] < 0.15 and len(result["tuning"]["trials"]) > 5
    alone, losses = HistGradientBoostingClassifier(max_iter=40), []
    for rows in np.arange(len(x)).reshape(4, -1):
        chances = alone.fit(x[rows[:450]], y[rows[:450]]).predict_proba(x[rows[450:]])
        losses.append(log_loss(y[rows[450:]], chances))
    assert ours < 1.6 * np.mean(losses) < np.log(2) / 2
    assert result["comparison"]["global"]["test_log_loss"] > 2 * ours


@pytest.mark.parametrize("kind", ["two", "three", "quantity"])
def test_small_devices_that_are_alike_gain_from_one_forest(kind):
    x, y, owner = checkerboards(12, 80, alike=True)
    y = {"two": y, "three": y * (1 + (x[:, 2] > 0)), "quantity": y + 0.1 * x[:, 3] + owner}[kind]

    done = simulate(from_arrays(x, y, owner), Job(model="trees", **COMPARED), World.instant())

    matches = {each["baseline"]: each for each in done.result()["verdict"]["matches"]}
    assert matches["local"]["outcome"] == "better" and not done.result()["cut_short"]
    assert matches["intercepts"]["theirs"] < matches["local"]["theirs"]
    if kind == "quantity":  # Only an intercept can know a device's level.
        assert matches["global"]["theirs"] > 3 * matches["intercepts"]["theirs"]


def test_a_comparison_of_trees_outlasts_a_restart_in_every_stage_and_an_absent_device():
    fleet = from_arrays(*checkerboards(4, 120, alike=True))
    job, seen = Job(model="auto", folds=2, scale="standard", **COMPARED), []
    top = Tabletop(fleet, job)
    top.rounds(1)
    while not top.coordinator.converged:
        stage = top.coordinator.training.plan.key
        top.run(lambda stage=stage: top.coordinator.training.plan.key != stage)
        seen.append(top.coordinator.activity)
        saved = as_stored(top.rounds(top.coordinator.activity != "fitting local").snapshot())
        top.coordinator = Coordinator(METHODS, job, 4, TIMING, 2, saved)
        for name, agent in top.agents.items():
            top.unread[name].clear()
            if name != "3" or seen[-1] != "fitting local":
                top.say(name, [agent.hello()])
        assert len(seen) < 30

    result = top.run().result()
    assert {"fitting local", "tuning global", "fitting intercepts", "training"} < set(seen)
    assert result["job"]["model"] == "trees" and result["verdict"]["devices"] == 3


@pytest.mark.parametrize("model", ["auto", "trees"])
@pytest.mark.parametrize("rounds", [10, 80, 150])
def test_a_comparison_that_runs_out_of_rounds_still_gives_a_model(model, rounds):
    job = Job(model=model, folds=2, max_rounds=rounds, **COMPARED)

    done = simulate(from_arrays(*checkerboards(3, 120, alike=True)), job, World.instant())

    assert done.round <= rounds and len(done.model().devices) == 3
    assert done.result()["verdict"] or done.result()["cut_short"]


def lines(sizes):
    random, owner = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    x = random.normal(size=(len(owner), 3))
    return from_arrays(x, x[:, 0] + random.normal(size=len(x)) / 2, owner)


def test_new_rows_leave_the_comparison_on_its_own_rows_and_mark_it_as_old():
    later = lines([120] * 3)
    first = {name: table.take(np.arange(100)) for name, table in later.items()}
    top = Tabletop(first, Job(scale="standard", folds=2, **COMPARED), continual=True)
    before = top.run().result()

    after = top.give(later).result()

    assert after["test_error"] != before["test_error"] and not before["verdict"]["old"]
    assert after["comparison"] == before["comparison"] and after["verdict"]["old"]
    assert after["verdict"]["matches"] == before["verdict"]["matches"]
    status = Views(top.coordinator.run).status(limit=3)
    assert "Rows have come since" in status.benefit.detail
    assert status.compared.error == pytest.approx(before["test_error"])
    assert not any(device.baseline_errors for device in status.devices)


def test_a_device_that_is_slow_to_start_has_every_baseline():
    timing = Timing(first_deadline=0.01, shortest_deadline=0.01, resend_after=0.0)
    top = Tabletop(lines([40] * 4), Job(scale="standard", folds=2, **COMPARED), timing)
    top.run(lambda: top.coordinator.training is not None)
    top.frozen.add("0")
    top.run(lambda: top.now > 5)
    assert top.coordinator.activity == "fitting local"
    top.frozen.clear()

    result = top.run().result()

    assert result["verdict"]["devices"] == 4 and not result["cut_short"]

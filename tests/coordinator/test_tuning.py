"""Cross-validation and the comparison, judged on rows that neither has seen."""

from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.plan.plan import BASELINES
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.methods.registry import METHODS
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.synthetic import demo_fleet
from fedmocha.simulation.world import World
from support.planted import fleet_of, random_fleet
from support.reference import fleet_named
from support.tables import run_of as train
from support.tables import splits_of
from support.tabletop import TIMING, Tabletop


def test_a_candidates_score_is_the_closed_forms_cross_validated_error():
    fleet = random_fleet(3, 4, "squared", rows=30)
    trial = train(fleet, regularizer="local", scale="none").trials[0]
    errors = []
    for name, table in fleet.items():
        rows, y = np.column_stack([table.numbers, np.ones(len(table))]), table.target
        fold, squares = splits_of(table, name).folds(None, y[None], 5), 0.0
        for out in (fold == number for number in range(5)):
            kept, n = rows[~out], (~out).sum()
            gram = kept.T @ kept / n + 2 * trial["lam"] * np.eye(5)
            squares += (
                (rows[out] @ np.linalg.solve(gram, kept.T @ y[~out] / n) - y[out]) ** 2
            ).sum()
        errors.append(np.sqrt(squares / len(y)))
    assert trial["error"] == pytest.approx(np.mean(errors), rel=1e-4)


@pytest.mark.parametrize("loss", ["squared", "hinge"])
@pytest.mark.parametrize("identical", [True, False])
def test_defaults_keep_up_with_the_better_of_local_and_global(loss, identical):
    models = np.random.default_rng(0).normal(size=(1 if identical else 12, 9)) * np.ones((12, 1))
    result = train(fleet_of(models, 160, loss, noise=1.0), test_fraction=0.7, compare=True).result()
    rival = min(("local", "global"), key=lambda name: result["comparison"][name]["test_error"])
    assert rival == ("global" if identical else "local")
    behind = [d["test"]["loss"] - d["baselines"][rival]["loss"] for d in result["devices"]]
    assert np.mean(behind) <= 2 * np.std(behind, ddof=1) / np.sqrt(len(behind))


def test_a_regularizer_that_is_asked_for_is_kept():
    fleet = fleet_of(np.ones((12, 9)), 40, "squared", noise=1.0)
    assert train(fleet).job.regularizer == "mixed"
    assert train(fleet, regularizer="covariance").job.regularizer == "covariance"
    assert Job(lam=0.1).regularizer == "covariance"


def test_the_grid_widens_and_the_choice_does_not_depend_on_units():
    fleet = random_fleet(4, 3, "squared", rows=40)
    exact = fleet_of(np.random.default_rng(1).normal(size=(4, 4)), 40, "squared", noise=1e-3)
    options = {"regularizer": "local", "scale": "center"}
    noisy_lam = train(fleet, **options).job.lam
    assert train(exact, **options).job.lam < noisy_lam / 100
    larger = {name: replace(table, numbers=table.numbers * 1000) for name, table in fleet.items()}
    errors = [train(each, test_fraction=0.3).result()["test_error"] for each in (fleet, larger)]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


def test_the_scaling_is_chosen_too():
    coordinator = train(demo_fleet(9))
    assert {trial["scale"] for trial in coordinator.trials} == {"standard", "center"}
    assert coordinator.job.scale == "standard"


def test_the_rbf_kernel_learns_a_ring_that_a_line_cannot():
    rng = np.random.default_rng(0)
    points = [rng.normal(size=(150, 2)) for _ in range(3)]
    fleet = {
        f"d{t}": Table(x, None, np.sign((x**2).sum(axis=1) - 1.4)) for t, x in enumerate(points)
    }
    curved = train(fleet, kernel="rbf", components=64, test_fraction=0.3)
    assert len({trial["width"] for trial in curved.trials}) >= 3
    assert (
        curved.result()["test_error"]
        < 0.06
        < 0.3
        < train(fleet, test_fraction=0.3).result()["test_error"]
    )


@pytest.mark.parametrize("limit", [1, 2, 12])
def test_too_few_rounds_for_tuning_still_give_a_model(limit):
    coordinator = train(demo_fleet(6), max_rounds=limit)
    assert coordinator.round <= limit and coordinator.model().coef.any()


def test_a_restart_while_tuning_keeps_the_scores_so_far():
    fleet, job = random_fleet(4, 3, "squared", rows=20), Job()
    top = Tabletop(fleet, job)
    before = top.run(lambda: len(top.coordinator.trials) >= 6)
    top.coordinator = Coordinator(METHODS, job, len(fleet), TIMING, 2, before.snapshot())
    assert top.coordinator.trials == before.trials and top.coordinator.activity == "tuning"
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])
    assert top.run().converged and top.coordinator.trials[0]["error"] == before.trials[0]["error"]


def test_tuning_does_not_wait_for_a_frozen_device():
    top = Tabletop(random_fleet(6, 3, "squared", rows=20), Job())
    top.rounds(2)
    top.frozen.add("d0")
    top.run(lambda: top.coordinator.activity == "training")
    assert len(top.coordinator.trials) > 8 and top.now <= 2 * TIMING.first_deadline


def test_tuning_on_thirty_phones_stays_within_its_budget(shared):
    fleet = fleet_named(shared, "har")
    result = train(fleet, positive="4", test_fraction=0.25).result()
    assert result["converged"] and result["rounds"] <= 400 and result["test_error"] < 0.008
    assert (result["bytes_up"] + result["bytes_down"]) / len(fleet) <= 10e6


def test_the_first_device_back_after_an_outage_does_not_tune_for_everybody():
    top = Tabletop(random_fleet(6, 3, "squared", rows=20), Job())
    coordinator = top.rounds(1)
    away = list(top.agents)[1:]
    for name in away:
        coordinator.disconnected(name, top.now)
        top.unread[name].clear()
    top.run(lambda: top.now > 10 or coordinator.trials)
    assert coordinator.trials == [] and coordinator.round < 30
    top.run(lambda: coordinator.activity == "training")
    assert coordinator.trials and top.now < 60, "nor is it kept waiting for ever"


def test_a_late_device_gets_its_baselines_too():
    fleet = random_fleet(6, 3, "squared", rows=20)
    result = simulate(fleet, Job(lam=0.1, compare=True), World(late={"d0": 3})).result()
    assert all(set(device["baselines"]) == set(BASELINES) for device in result["devices"])

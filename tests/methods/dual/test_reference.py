"""The solved problems on public data: their optima, and the rounds that they may take."""

import json

import numpy as np
import pytest

from fedmocha.cli.main import main
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.reference import CLUSTERED, PROBLEMS, objective_of, path_of, problem

QUICK = [name for name in PROBLEMS if name.startswith(("small", "vehicle"))]


def rounds_to_optimum(shared, name, world=None, **options):
    fleet, job, optimum = problem(shared, name, **options)
    coordinator = simulate(fleet, job, world(list(fleet)) if callable(world) else world)
    assert coordinator.converged
    assert coordinator.dual <= optimum * (1 + 1e-6)
    assert optimum * (1 - 1e-6) <= coordinator.primal <= optimum * (1 + 1.001e-3)
    return coordinator.round


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_stored_model_has_the_objective_that_is_reported(shared, tmp_path, name):
    fleet, job, optimum = problem(shared, name)
    simulate(fleet, job).outputs().write(tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    recomputed = objective_of(np.load(tmp_path / "model.npz"), fleet, job)
    assert recomputed == pytest.approx(result["primal"], rel=1e-6)
    assert result["dual"] <= optimum * (1 + 1e-6)
    assert recomputed == pytest.approx(optimum, rel=1.001e-3)
    assert result["rounds"] <= 25


def test_thirty_phones_train_over_grpc(shared, tmp_path):
    fleet, job, optimum = problem(shared, "har-covariance")
    options = "--positive 4 --loss hinge --lam 5e-4 --ridge 5e-4 --scale none"
    assert main(["run", str(path_of(shared, "har")), *options.split(), "--out", str(tmp_path)]) == 0
    reached = objective_of(np.load(tmp_path / "model.npz"), fleet, job)
    assert reached == pytest.approx(optimum, rel=1.001e-3)


@pytest.mark.parametrize("name", ["small-mean", "vehicle-mean"])
def test_the_papers_step_reaches_the_same_optimum(shared, name):
    assert rounds_to_optimum(shared, name, method="mocha") > 25


@pytest.mark.parametrize("name", PROBLEMS)
def test_half_of_the_replies_may_be_lost(shared, name):
    assert rounds_to_optimum(shared, name, World(drop=0.5)) <= 100


@pytest.mark.parametrize("name", QUICK)
def test_nine_in_ten_may_be_lost_or_devices_may_do_half_a_pass(shared, name):
    assert rounds_to_optimum(shared, name, World(drop=0.9)) <= 5_000
    assert rounds_to_optimum(shared, name, max_passes=0.5) <= 5_000


@pytest.mark.parametrize("name", PROBLEMS + CLUSTERED)
def test_a_third_of_the_devices_may_be_five_rounds_late(shared, name):
    assert (
        rounds_to_optimum(shared, name, lambda names: World(late=dict.fromkeys(names[::3], 5)))
        <= 200
    )


def test_single_precision_messages_leave_a_gap_of_1e_6_within_reach(shared):
    fleet, job, optimum = problem(shared, "small-mean", tol=1e-6)
    coordinator = simulate(fleet, job)
    assert coordinator.converged
    assert coordinator.primal == pytest.approx(optimum, rel=1.5e-6)

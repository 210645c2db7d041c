"""Every loss with every convex regularizer, under both steps, against CVXPY."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fedmocha.core.graph import graph_from_edges
from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import read_fleet
from support.objectives import optimum
from support.planted import random_fleet

CONVEX = ["mixed", "mean", "groups", "graph", "covariance", "clustered", "local", "global"]
SHAPES = {"few-devices": (3, 5), "many-devices": (6, 2)}


def job_for(kind, loss, names, **more):
    options = {"regularizer": kind, "lam": 0.1, "ridge": 0.03, "clusters": 2, "eta": 0.2}
    if kind == "groups":
        options |= {"regularizer": "mean", "groups": {n: str(t % 2) for t, n in enumerate(names)}}
    if kind == "graph":
        options["graph"] = graph_from_edges((n, names[t // 2], 1 + t) for t, n in enumerate(names))
    options |= {"shared": 0.02, "intercept_ridge": 0.05}
    options |= {"huber_delta": 0.5, "scale": "none", "tol": 5e-5, "max_rounds": 2000}
    return Job(loss=loss, **options | more)


def check(fleet, job, best):
    def close(primal):
        return primal == pytest.approx(best, rel=1e-4)

    # Alternation finds a singular covariance long before it can prove that it has.
    patient = job.method == "splitting" or job.regularizer not in ("covariance", "mixed")
    done = simulate(fleet, job, World.instant(), lambda c: bool(not patient and close(c.primal)))
    assert done.converged or not patient
    assert close(done.primal)
    assert done.dual <= best * (1 + 1e-6)
    return done.model().weights[:, 0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", CONVEX)
@pytest.mark.parametrize("loss", CLASSIFICATION_LOSSES[:3] + REGRESSION_LOSSES)
def test_both_steps_agree_with_cvxpy(loss, kind, shape):
    fleet = random_fleet(*SHAPES[shape], loss)
    job = job_for(kind, loss, list(fleet))
    best = optimum(fleet, job)
    weights = check(fleet, job, best)
    assert optimum(fleet, job, weights) == pytest.approx(best, rel=1e-4)
    check(fleet, replace(job, method="mocha", omega_every=3), best)


@pytest.mark.parametrize("method", ["splitting", "mocha"])
@pytest.mark.parametrize("kind", CONVEX[:-1])
def test_devices_that_share_a_task_train_one_model(kind, method):
    fleet = random_fleet(6, 3, "logistic")
    tasks = {"d0": "a", "d2": "a", "d5": "a", "d1": "b", "d4": "b"}
    job = job_for(kind, "logistic", ["a", "b", "d3"], tasks=tasks, method=method)
    best = optimum(fleet, job)
    weights = check(fleet, job, best)
    assert len(np.unique(weights, axis=0)) == 3
    assert optimum(fleet, job, weights) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mocha", "gamma": 0.5},
        {"method": "mocha", "sigma_prime": "shared"},
        {"method": "mocha", "sigma_prime": 4.0},
        {"method": "mocha", "omega_every": 1, "weighting": "row"},
        {"method": "cocoa", "theta": 0.5},
        {"method": "minibatch-sdca", "batch": 6, "step_size": 2.0},
    ],
    ids=str,
)
def test_the_papers_controls_leave_the_optimum_alone(options):
    fleet = random_fleet(4, 3, "smooth-hinge")
    job = job_for("covariance", "smooth-hinge", list(fleet), **options)
    check(fleet, job, optimum(fleet, job))


@pytest.mark.parametrize("kind", ["mean", "covariance", "global"])
def test_minibatch_sgd_nears_the_optimum_and_claims_no_proof(kind):
    fleet = random_fleet(4, 3, "hinge")
    job = job_for(kind, "hinge", list(fleet), method="minibatch-sgd", batch=6, max_rounds=300)
    done = simulate(fleet, job)
    assert 1 <= done.primal / optimum(fleet, job) <= 1.02
    assert (done.dual, done.gap, done.converged) == (None, None, False)


@pytest.mark.parametrize("name", ["small-clustered", "har-clustered"])
def test_the_clustered_reference_problems_take_at_most_30_rounds(shared, name):
    problem = json.loads((shared / "reference/problems.json").read_text())[name]
    (path,) = (shared / "data").glob(f"{problem['data']}.*")
    fleet = read_fleet(path, label=None, ignore=(), device_column=None)
    options = problem["parameters"] | {"positive": "4" if problem["data"] == "har" else None}
    done = simulate(fleet, Job(loss="hinge", regularizer="clustered", scale="none", **options))
    assert done.converged
    assert done.round <= 30
    assert done.dual <= problem["optimum"] <= done.primal <= 1.001 * problem["optimum"]

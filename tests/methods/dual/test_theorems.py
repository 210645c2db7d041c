"""The paper's theorems, checked on the running algorithm. Ω is fixed, and rows are summed."""

import math
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

from fedmocha.core.graph import graph_from_matrix
from fedmocha.core.job import Job
from fedmocha.core.losses import make_loss
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver import Solver
from fedmocha.optimize.regularizers import make_regularizer
from fedmocha.optimize.steps.mocha import sigma_prime
from fedmocha.preprocessing.rows import Rows
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.true_theta import MeasuredSolver
from fedmocha.simulation.world import World
from support.objectives import given_omega, minimum, optimum
from support.planted import design, random_fleet

PAPER = Job(regularizer="mean", lam=4.0, ridge=2.0, weighting="row", scale="none", method="mocha")


def problem_of(coordinator):
    return coordinator.training.strategy.optimizer.problems[0]


def duals(fleet, job, world):
    """The dual value after each round: the current one, where the coordinator keeps its best."""
    regularizer, values = make_regularizer(job, list(fleet), 0), []

    def watch(coordinator):
        problem = problem_of(coordinator)
        values.append(problem.share.sum() - regularizer.conjugate(problem.v))

    simulate(fleet, job, world, watch)
    return np.array(values)


def constants(fleet, job):
    """σ′ and each σ_t, from their definitions."""
    omega = given_omega(job, list(fleet))
    metric = np.linalg.inv(2 * (job.lam * omega + job.ridge * np.eye(len(fleet))))
    norms = np.array([np.linalg.norm(design(table), 2) ** 2 for table in fleet.values()])
    return (np.abs(metric).sum(axis=1) / metric.diagonal()).max(), metric.diagonal() * norms


@pytest.mark.parametrize("gamma", [1.0, 0.4])
@pytest.mark.parametrize("choice", ["per-task", "shared"])
@pytest.mark.parametrize("kind", ["mean", "graph", "covariance", "clustered", "graphical"])
def test_sigma_prime_satisfies_its_inequality(kind, choice, gamma):
    rng = np.random.default_rng(0)
    names, root = list("abcdefg"), rng.normal(size=(7, 4))
    graph = graph_from_matrix(root @ root.T, names) if kind == "graph" else None
    job = Job(regularizer=kind, lam=0.5, graph=graph, sigma_prime=choice, gamma=gamma)
    regularizer = make_regularizer(job, names, 4)
    regularizer.refit(root + 1)
    metric = regularizer.metric().apply(np.eye(7))
    # It holds for every α, whatever the rows, exactly if this matrix is positive semidefinite.
    spare = np.diag(sigma_prime(job, regularizer.metric()) * metric.diagonal()) - gamma * metric
    assert np.linalg.eigvalsh(spare)[0] >= -1e-10


@pytest.mark.parametrize("gamma", [1.0, 0.5])
@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_with_omega_fixed_the_dual_never_worsens(loss, gamma):
    job = replace(PAPER, loss=loss, ridge=0.1, gamma=gamma, max_passes=0.5, max_rounds=60, tol=1e-9)
    values = duals(random_fleet(5, 4, loss), job, World(drop=lambda _, h: 0.4 * (h > 1)))
    assert len(values) == 60
    assert np.diff(values).min() >= -1e-6 * values[-1]


def test_too_small_a_sigma_prime_does_worsen_the_dual():
    job = replace(PAPER, loss="squared", lam=400.0, ridge=4.0, sigma_prime=1.0, max_rounds=10)
    assert np.diff(duals(random_fleet(5, 4, "squared"), job, World())).min() < -1


@pytest.mark.parametrize(("loss", "mu"), [("smooth-hinge", 0.5), ("logistic", 4), ("squared", 1)])
def test_smooth_losses_meet_the_linear_rate(loss, mu):
    fleet, chance, theta = random_fleet(4, 3, loss, rows=6), 0.3, 0.5
    job = replace(PAPER, loss=loss, theta=theta, tol=1e-12, max_rounds=30)
    shared, sigmas = constants(fleet, job)
    rate = 1 - (1 - chance) * (1 - theta) * mu / (mu + sigmas.max() * shared)
    world, best = World(drop=lambda _, h: chance * (h > 1)), optimum(fleet, job)
    runs = [duals(fleet, replace(job, seed=seed), world) for seed in range(5)]
    left = best - np.mean([np.pad(run, (0, 30 - len(run)), "edge") for run in runs], axis=0)
    assert (left <= best * (rate ** np.arange(1, 31) + 1e-6)).all()


@pytest.mark.parametrize("accuracy", [1e-1, 1e-2])
def test_the_hinges_averaged_iterate_meets_its_bound(accuracy):
    fleet, theta = random_fleet(3, 2, "hinge", rows=5), 0.5
    job = replace(PAPER, loss="hinge", theta=theta, tol=1e-12)
    shared, sigmas = constants(fleet, job)
    sizes, best = [len(table) for table in fleet.values()], optimum(fleet, job)
    scale, epsilon = shared * (sigmas @ sizes) / sum(sizes) ** 2, accuracy * best
    first = max(0, 1 + math.log(2 * best / (4 * scale)) / (1 - theta))
    start = math.ceil(first + 16 * scale / ((1 - theta) * epsilon))
    end = math.ceil(start + 2 / (1 - theta) * max(1, 2 * scale / epsilon))
    points = []

    def watch(coordinator):
        points.append((problem_of(coordinator).share.sum(), problem_of(coordinator).v.copy()))

    simulate(fleet, replace(job, max_rounds=end), World.instant(), watch)
    points += points[-1:] * (end - len(points))  # Where the gap has closed, nothing moves.
    regularizer = make_regularizer(job, list(fleet), 0)

    def left(begin, stop):
        # The hinge's share of the dual is linear in α, as v is, so both can be averaged.
        share, v = (np.mean(part, axis=0) for part in zip(*points[begin:stop], strict=True))
        return best - (share - regularizer.conjugate(v))

    assert left(start, end) <= epsilon
    # The same 1/H decay, from the first rounds on.
    assert all(left(h, 2 * h) <= left(1, 2) / h + 1e-6 * best for h in (2, 4, 8, 16))


@pytest.mark.parametrize("method", ["mocha", "splitting"])
def test_it_converges_as_availability_fades_like_one_over_root_h(method):
    fleet = random_fleet(5, 4, "smooth-hinge")
    job = replace(PAPER, loss="smooth-hinge", ridge=0.2, tol=1e-5, method=method)
    done = simulate(fleet, job, World(drop=lambda _, h: 1 - 1 / math.sqrt(h)))
    assert done.converged
    assert done.primal == pytest.approx(optimum(fleet, job), rel=2e-5)


def test_a_device_that_never_replies_leaves_the_optimum_of_the_others():
    fleet = random_fleet(4, 3, "hinge")
    job = replace(PAPER, loss="hinge", max_rounds=100)
    done = simulate(fleet, job, World(drop=lambda name, _: float(name == "d3")))
    assert not done.converged
    del fleet["d3"]
    assert done.primal == pytest.approx(optimum(fleet, job), rel=1e-3)


def test_the_true_theta_is_the_papers_and_lies_under_its_bound():
    table = random_fleet(1, 8, "hinge", rows=40)["d0"]
    x, y, centre, found = design(table), table.target, np.full(9, 0.1), {}
    for kind in (Solver, MeasuredSolver):
        solver, alpha, meter = kind(Rows(x)), np.zeros((1, len(y))), FlopMeter(1e9)
        solver.pose(make_loss("hinge", 0), y[None], np.ones_like(alpha))
        meter.limit(1.0)
        limits = {"theta": 1e-6, "gap_tolerance": np.zeros(1), "max_passes": 1.0, "seed": 0}
        progress = solver.improve(alpha, (0,), centre[None], np.ones(1), meter=meter, **limits)
        found[kind] = progress.theta[0], meter.elapsed()
    a = cp.Variable(len(y))
    cost = centre @ (x.T @ a) + cp.sum_squares(x.T @ a) / 2 - y @ a
    least = minimum(cost, [cp.multiply(y, a) >= 0, cp.multiply(y, a) <= 1])
    a.value = alpha[0]
    assert found[MeasuredSolver][0] == pytest.approx((cost.value - least) / -least, abs=1e-5)
    assert 0 < found[MeasuredSolver][0] <= found[Solver][0]
    assert found[MeasuredSolver][1] == found[Solver][1]

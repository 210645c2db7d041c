"""The solver reaches the optimum, by CVXPY, a closed form or an independently computed gap."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from fedmocha.core.losses import make_loss
from fedmocha.device_agent.solver import Solver
from fedmocha.preprocessing.rows import Rows
from support.subproblems import LOSSES, WIDTH, Subproblem, flop_meter

LAYOUTS = ("float64", "float32", "sparse")


def solve(problem, layout="float64", **options):
    alpha = problem.zeros()
    progress = problem.improve(problem.solver(layout), alpha, **options)
    assert progress.solved
    return alpha[0], progress


@pytest.mark.parametrize("shape", [(12, 9), (200, 12), (70, 160)])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_layout_agrees_with_cvxpy(loss, shape):
    problem = Subproblem.random(loss, *shape)
    optimum = problem.optimum()
    for layout in LAYOUTS:
        alpha, progress = solve(problem, layout)
        assert problem.dual(alpha) == pytest.approx(optimum, rel=1e-5, abs=1e-7)
        assert problem.gap(alpha) < 1e-7
        v = alpha @ problem.x
        np.testing.assert_allclose(progress.v[0], v, atol=1e-12)
        scores = problem.x @ (problem.centre + problem.tau * v)
        np.testing.assert_allclose(progress.scores[0], scores, atol=1e-8)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_and_duals_match_their_definitions(loss, layout):
    problem = Subproblem.random(loss, 40, 7)
    rng = np.random.default_rng(1)
    solver = problem.solver(layout, copies=3)
    alpha = rng.normal(size=(3, 40)) / 40
    solver.make_feasible(alpha)
    expected = [-problem.conjugates(alpha[2]), -problem.conjugates(alpha[0])]
    np.testing.assert_allclose(solver.duals((2, 0), alpha), expected, rtol=1e-12)
    models = rng.normal(size=(2, 7)) * [[1], [100]]
    expected = [problem.c @ problem.row_losses(problem.x @ model).value for model in models]
    np.testing.assert_allclose(solver.losses((2, 0), solver.scores(models)), expected, rtol=1e-12)


def hard_rows(kind, n, d):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(n, d))
    if kind == "badly scaled":
        x = x * np.logspace(3, -3, d) + 10 ** rng.uniform(-1, 2, d)
    if kind == "nearly low rank":
        x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + 1e-3 * x + 5
    if kind == "repeated":
        x = x[rng.integers(n // 5, size=n)].round()
        x[:, 1], x[:, 2], x[::7] = x[:, 0], 3, 0
    return x


@pytest.mark.parametrize("shape", [(1500, 20), (120, 200)])
@pytest.mark.parametrize("kind", ["badly scaled", "nearly low rank", "repeated"])
@pytest.mark.parametrize("loss", LOSSES)
def test_hard_rows_take_few_passes_cold_or_warm(loss, kind, shape):
    problem = Subproblem.random(loss, *shape, tau=3000, x=hard_rows(kind, *shape))
    solver, alpha = problem.solver("float32"), problem.zeros()
    for factor in (1, 0.3, 2):
        problem = replace(problem, tau=3000 * factor, centre=problem.centre / factor)
        before = problem.gap(alpha[0])
        progress = problem.improve(solver, alpha, theta=0.0, gap_tolerance=np.array([1e-7]))
        assert problem.gap(alpha[0]) < 1e-6 < before
        assert progress.passes[0] < 5000


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", LOSSES)
def test_degenerate_devices(loss, layout):
    few = [Subproblem.random(loss, n, 4) for n in (1, 2, 3)]
    plain = Subproblem.random(loss, 60, 4)
    odd = [
        replace(plain, y=np.ones(60)),
        replace(plain, x=np.zeros((60, 4))),
        replace(plain, x=np.ones((60, 4))),
        replace(plain, c=np.zeros(60)),
    ]
    for problem in few + odd:
        alpha, progress = solve(problem, layout)
        assert abs(problem.gap(alpha)) < 1e-8
        assert 0 <= progress.theta[0] < 1e-6


@pytest.mark.parametrize("shape", [(110, 28), (60, 90)])
def test_squared_loss_solves_each_fold_and_tau_in_a_few_passes(shape):
    n, d = shape
    problem = Subproblem.random("squared", n, d, x=hard_rows("nearly low rank", n, d))
    x, y = problem.x, problem.y
    weights = np.array([np.arange(n) % 3 != k % 3 for k in range(9)]) / n
    solver, alpha = Solver(Rows(x)), np.zeros((9, n))
    solver.pose(make_loss("squared", 0), np.tile(y, (9, 1)), weights)
    chosen = (8, 0, 1, 2, 3, 4, 6)
    tau, centre = np.logspace(0, 4, 7), np.random.default_rng(0).normal(size=(7, d))
    options = {"theta": 1e-9, "gap_tolerance": np.zeros(7), "max_passes": np.inf, "seed": 0}
    progress = solver.improve(alpha, chosen, centre, tau, meter=flop_meter(), **options)
    for j, p in enumerate(chosen):
        system = x.T * weights[p] @ x + np.eye(d) / tau[j]
        expected = np.linalg.solve(system, x.T @ (weights[p] * y) + centre[j] / tau[j])
        np.testing.assert_allclose(centre[j] + tau[j] * progress.v[j], expected, atol=1e-6)
    assert progress.passes.max() < 5
    assert not alpha[[5, 7]].any()


@pytest.mark.parametrize("loss", LOSSES)
def test_wide_centred_rows_that_would_not_fit_if_dense(loss):
    n, d = 2000, 500_000
    rng = np.random.default_rng(3)
    places = np.repeat(np.arange(n), 20), (d ** rng.random(20 * n)).astype(int) - 1
    matrix = sparse.csr_array((rng.random(20 * n), places), shape=(n, d))
    offset = matrix.mean(axis=0)
    problem = replace(Subproblem.random(loss, n, 2), centre=np.zeros(d))
    solver, alpha = Solver(Rows(matrix, offset)), problem.zeros()
    solver.pose(make_loss(loss, WIDTH), problem.y[None], problem.c[None])
    problem.improve(solver, alpha, theta=1e-7)
    v = matrix.T @ alpha[0] - alpha.sum() * offset
    scores = problem.tau * (matrix @ v - offset @ v)
    losses = problem.c @ problem.row_losses(scores).value
    assert losses + problem.conjugates(alpha[0]) + problem.tau * v @ v < 1e-6


def test_a_har_device_is_solved_in_a_few_passes(shared):
    with np.load(shared / "data" / "har.npz") as data:
        own = data["task"] == data["task"][0]
        x, y = data["X"][own].astype(float), np.where(data["y"][own] == 4, 1.0, -1.0)
    problem = Subproblem("hinge", x, y, np.full(len(y), 1 / len(y)), np.zeros(561), 1000)
    alpha, progress = solve(problem, theta=1e-6)
    assert problem.gap(alpha) < 2e-6 * problem.dual(alpha)
    assert progress.passes[0] < 50  # Coordinate steps alone need thousands.


@pytest.mark.parametrize("loss", LOSSES)
def test_a_response_without_stiffness_is_minus_the_gradient(loss):
    problem = Subproblem.random(loss, 50, 3)
    scores = 3 * np.random.default_rng(4).normal(size=50)
    rise = problem.row_losses(scores + 1e-6).value - problem.row_losses(scores - 1e-6).value
    response = problem.solver().respond(0, np.zeros(50), scores, np.zeros(50))
    np.testing.assert_allclose(response, -problem.c * rise / 2e-6, atol=1e-9)


def test_the_logistic_step_is_exact_at_any_stiffness():
    rng = np.random.default_rng(5)
    n = 5000
    anchor, scores, stiffness = rng.random(n) ** 9, 5 * rng.normal(size=n), np.logspace(-3, 9, n)
    solver = Solver(Rows(np.ones((n, 1))))
    solver.pose(make_loss("logistic", 0), np.ones((1, n)), np.ones((1, n)))
    b = solver.respond(0, anchor, scores, stiffness)
    slope = np.log(b / (1 - b)) + scores + stiffness * (b - anchor)
    error = slope / (1 / (b * (1 - b)) + stiffness)
    assert np.abs(error / b).max() < 1e-8


def test_tall_hinge_problems_take_few_passes_however_weak_the_regularizer():
    problem = Subproblem.random("hinge", 8000, 20)
    solver, alpha = problem.solver(), problem.zeros()
    for tau in (1e4, 1e5, 1e6):
        problem = replace(problem, tau=tau)
        progress = problem.improve(solver, alpha, theta=1e-3)
        assert problem.gap(alpha[0]) < 1e-3
        assert progress.passes[0] < 200


def test_the_hinge_is_solved_on_columns_of_very_different_sizes():
    rng = np.random.default_rng(6)
    x = rng.normal(size=(200, 30))
    y = np.sign(x.sum(axis=1) + 3 * rng.normal(size=200))
    x *= np.geomspace(1e-3, 1e5, 30)
    problem = Subproblem("hinge", x, y, np.full(200, 1 / 200), np.zeros(30), 100)
    alpha, _ = solve(problem, theta=1e-3)
    assert problem.gap(alpha) < 2e-3 * problem.dual(alpha)

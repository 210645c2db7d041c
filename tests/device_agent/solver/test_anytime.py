"""Stopping the solver at any moment is safe, and what it says of its work is true."""

import math
import tracemalloc

import numpy as np
import pytest

from fedmocha.core.losses import make_loss
from fedmocha.device_agent.solver import Solver
from fedmocha.preprocessing.rows import Rows
from support.subproblems import LOSSES, Subproblem, flop_meter

SHAPES = [(300, 12), (80, 150)]


class SlicedMeter:
    """Like a clock: it hands out equal slices, and gives no warning of the end."""

    def __init__(self, flops, slice_flops):
        self.left, self.slice_flops = flops, slice_flops

    def grant(self):
        return self.slice_flops if self.left > 0 else 0.0

    def spend(self, flops):
        self.left -= flops


@pytest.mark.parametrize("layout", ["float64", "sparse"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_stop_leaves_a_better_alpha_and_a_true_theta(loss, shape, layout):
    problem = Subproblem.random(loss, *shape, tau=1000)
    best = problem.zeros()
    problem.improve(problem.solver(), best)
    assert problem.gap(best[0]) < 1e-7
    optimum, start = problem.dual(best[0]), problem.zeros()
    problem.improve(problem.solver(), start, max_passes=1)
    before = problem.dual(start[0])
    for flops in np.geomspace(1e3, 1e8, 24):
        for meter in (flop_meter(flops), SlicedMeter(flops, 700)):
            alpha = start.copy()
            progress = problem.improve(problem.solver(layout), alpha, meter=meter)
            after = problem.dual(alpha[0])
            assert after > before
            assert optimum - after <= progress.theta[0] * (optimum - before) + 1e-10
            assert progress.solved == (progress.theta[0] <= 1e-9)
            np.testing.assert_allclose(progress.v, alpha @ problem.x, atol=1e-12)


@pytest.mark.parametrize("limit", ["no time", "half a pass"])
@pytest.mark.parametrize("loss", LOSSES)
def test_small_budgets_add_up_to_the_optimum(loss, limit):
    problem = Subproblem.random(loss, 60, 6, tau=5)
    solver, alpha = problem.solver(), problem.zeros()
    values = []
    for _ in range(3000):
        options = {"meter": flop_meter(0)} if limit == "no time" else {"max_passes": 0.5}
        progress = problem.improve(solver, alpha, **options)
        assert progress.passes[0] < 0.6
        values.append(problem.dual(alpha[0]))
    assert np.diff(values).min() > -1e-14
    assert problem.gap(alpha[0]) < 1e-5


@pytest.mark.parametrize("loss", LOSSES)
def test_it_stops_at_theta_or_at_a_small_enough_gap(loss):
    problem = Subproblem.random(loss, 300, 12)
    rough, exact = problem.zeros(), problem.zeros()
    quick = problem.improve(problem.solver(), rough, theta=0.5)
    thorough = problem.improve(problem.solver(), exact)
    assert quick.theta[0] <= 0.5
    assert quick.passes[0] <= thorough.passes[0]
    if loss != "squared":
        assert quick.passes[0] < thorough.passes[0]
        idle = problem.improve(problem.solver(), exact, gap_tolerance=np.array([1e-6]))
        assert idle.passes[0] == 0


@pytest.mark.parametrize("loss", LOSSES)
def test_asking_for_more_than_float64_can_give_still_ends(loss):
    problem = Subproblem.random(loss, 100, 30)
    alpha = problem.zeros()
    assert problem.improve(problem.solver(), alpha, theta=0.0).solved
    assert problem.gap(alpha[0]) < 1e-9


def test_problems_share_the_meter_evenly_and_keep_within_it():
    problem = Subproblem.random("hinge", 2000, 40, tau=1e4)
    solver = problem.solver(copies=8)
    allowed = 8 * 20 * solver.row_flops
    meter = flop_meter(allowed)
    progress = problem.improve(solver, problem.zeros(8), meter=meter)
    assert not progress.solved
    assert progress.passes.min() > 0.9 * progress.passes.max()
    assert 0.9 * allowed < meter.elapsed() < 1.01 * allowed
    assert progress.passes.sum() * 2 * solver.row_flops < meter.elapsed()


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_a_seed_repeats_exactly(loss):
    problem = Subproblem.random(loss, 300, 12)

    def run(seed):
        alpha, meter = problem.zeros(), flop_meter(1e5)
        problem.improve(problem.solver(), alpha, meter=meter, seed=seed)
        return alpha.tolist(), meter.elapsed()

    assert run(1) == run(1) != run(2**40)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_a_tall_matrix_is_not_copied(loss):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40_000, 100), dtype=np.float32) + 3
    y = np.sign(x[:, :1].T - 3.0 + rng.normal(size=40_000))
    weights, alpha = np.full_like(y, 1 / 40_000), np.zeros_like(y)
    Solver(Rows(x[:1]))
    tracemalloc.start()
    solver = Solver(Rows(x))
    solver.pose(make_loss(loss, 0), y, weights)
    options = {"theta": 1e-3, "gap_tolerance": np.zeros(1), "max_passes": math.inf, "seed": 0}
    progress = solver.improve(
        alpha, (0,), np.zeros((1, 100)), np.array([100.0]), meter=flop_meter(), **options
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert progress.theta[0] <= 1e-3
    assert peak < x.nbytes / 2

"""Products with the rows, the solver's guards, and how its kernels load."""

import weakref

import numpy as np
import pytest

from fedmocha.core.errors import InputError
from fedmocha.core.losses import make_loss
from fedmocha.device_agent.solver import Solver
from support.subproblems import Subproblem, laid_out


@pytest.mark.parametrize("count", [0, 1, 9])
@pytest.mark.parametrize("layout", ["float64", "float32", "sparse"])
def test_products_are_exact_in_float64(layout, count):
    x = Subproblem.random("hinge", 700, 500).x
    rng = np.random.default_rng(0)
    # Neither is C-ordered.
    models, alpha = rng.normal(size=(500, count)).T, rng.normal(size=(700, count)).T
    rows = laid_out(x, layout)
    for source in (rows, Solver(rows)):
        np.testing.assert_allclose(source.scores(models), models @ x.T, atol=1e-11)
        np.testing.assert_allclose(source.combine(alpha), alpha @ x, atol=1e-11)


def test_read_only_rows_are_accepted():
    problem = Subproblem.random("hinge", 20, 4)
    rows = laid_out(problem.x, "float64")
    rows.matrix.setflags(write=False)
    models = np.frombuffer(np.ones(4).tobytes())[None]
    np.testing.assert_allclose(Solver(rows).scores(models)[0], problem.x.sum(axis=1))


def test_arrays_of_the_wrong_shape_never_reach_a_kernel():
    problem = Subproblem.random("hinge", 20, 4)
    solver = problem.solver()
    for call in (
        lambda: solver.scores(np.ones((1, 3))),
        lambda: solver.combine(np.ones((1, 21))),
        lambda: solver.losses((0,), np.ones((1, 21))),
        lambda: solver.pose(make_loss("hinge", 0), np.ones((1, 19)), np.ones((1, 19))),
        lambda: problem.improve(solver, np.zeros((1, 19))),
        lambda: problem.improve(solver, np.zeros((1, 20), np.float32)),
    ):
        with pytest.raises(ValueError, match=r"expected|need|must"):
            call()


def test_an_unknown_loss_is_refused_by_name():
    with pytest.raises(InputError, match="not 'hinged'"):
        make_loss("hinged", 1)


@pytest.mark.parametrize("layout", ["float64", "float32", "sparse"])
def test_kernels_keep_no_array_alive(layout):
    problem = Subproblem.random("hinge", 20, 4)
    rows, alpha = laid_out(problem.x, layout), np.zeros((1, 20))
    solver = Solver(rows)
    solver.pose(make_loss("hinge", 0), np.ones((1, 20)), np.ones((1, 20)))
    v = problem.improve(solver, alpha).v
    assert alpha.any()
    references = [weakref.ref(each) for each in (alpha, v, solver.norms, rows.matrix)]
    del alpha, v, solver, rows
    assert all(reference() is None for reference in references)

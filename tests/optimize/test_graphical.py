import cvxpy as cp
import numpy as np
import pytest
from sklearn.covariance import graphical_lasso

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.optimize.regularizers import check_names, make_regularizer
from support.objectives import minimum, quadratic


def fitted(shape, **options):
    rng = np.random.default_rng(0)
    w = rng.normal(size=shape) + rng.normal(size=shape[1])
    job = Job(regularizer="graphical", lam=0.2, ridge=0.01, **options)
    regularizer = make_regularizer(job, list(map(str, range(shape[0]))), shape[1])
    regularizer.refit(w)
    return job, regularizer, w, regularizer.relationships(w).dense()


@pytest.mark.parametrize("shape", [(5, 12), (8, 3)])
def test_the_omega_step_agrees_with_scikit_learn(shape):
    job, _, w, omega = fitted(shape, omega_l1=0.3)
    rate = job.omega_l1 / (job.lam * shape[1])
    # scikit-learn leaves the diagonal free; a penalty there is the same as a larger variance.
    scatter = w @ w.T / shape[1] + rate * np.eye(shape[0])
    expected = graphical_lasso(scatter, rate, tol=1e-9, enet_tol=1e-12)[1]
    assert omega == pytest.approx(expected, abs=1e-4)
    assert ((omega == 0) == (expected == 0)).all()


@pytest.mark.parametrize("l1", [0.0, 0.4])
@pytest.mark.parametrize("shape", [(5, 12), (8, 3)])
def test_prox_conjugate_and_gradient_agree_with_cvxpy(shape, l1):
    job, regularizer, point, omega = fitted(shape, l1=l1)
    w = cp.Variable(shape)
    cost = job.lam * quadratic(w, omega) + job.ridge * cp.sum_squares(w) + l1 * cp.sum(cp.abs(w))
    minimum(2 * cost + cp.sum_squares(w - point) / 2)
    assert regularizer.prox(point, 2.0) == pytest.approx(w.value, abs=1e-4)
    assert regularizer.value(w.value) == pytest.approx(cost.value)
    conjugate = -minimum(cost - cp.sum(cp.multiply(point, w)))
    assert regularizer.conjugate(point) == pytest.approx(conjugate, rel=1e-6)
    assert regularizer.gradient(point) == pytest.approx(w.value, abs=3e-3)


def test_an_unfinished_conjugate_errs_upwards(monkeypatch):
    _, regularizer, point, _ = fitted((8, 3), l1=0.4)
    with monkeypatch.context() as patch:
        patch.setattr("fedmocha.optimize.regularizers.lasso._MOST_ITERATIONS", 1)
        rough = regularizer.conjugate(point)
    assert rough > regularizer.conjugate(point)


def test_the_default_graph_does_not_depend_on_the_units():
    job, regularizer, w, omega = fitted((8, 20))
    other = make_regularizer(job, regularizer.names, 20)
    other.refit(1000 * w)
    assert other.relationships(w).dense() * 1e6 == pytest.approx(omega, abs=1e-4)


def test_it_settles_and_survives_a_checkpoint():
    job, regularizer, w, _ = fitted((5, 12))
    assert not regularizer.settled
    restored = make_regularizer(job, regularizer.names, 12)
    restored.restore(regularizer.state())
    assert restored.value(w) == regularizer.value(w)
    restored.refit(w)
    assert restored.settled


def test_a_fleet_too_large_for_a_dense_omega_is_refused():
    with pytest.raises(InputError, match="at most 1,000 tasks"):
        check_names(Job(regularizer="graphical"), list(map(str, range(1001))))

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest

from fedmocha.core.graph import graph_from_edges, graph_from_matrix
from fedmocha.core.job import Job
from fedmocha.optimize.regularizers import make_regularizer
from fedmocha.optimize.regularizers.graph import LargeGraph
from support.objectives import minimum, penalty

KINDS = [
    "local",
    "mean",
    "groups",
    "covariance",
    "no-ridge",
    "clustered",
    "edges",
    "matrix",
]
SHAPES = [(4, 6), (6, 3), (1, 3)]


def build(kind, tasks, weights):
    names = [f"d{t}" for t in range(tasks)]
    rng = np.random.default_rng(tasks)
    options = {"regularizer": kind, "lam": 0.7, "ridge": 0.1, "clusters": 2, "eta": 0.1}
    options |= {"shared": 0.2, "intercept_ridge": 0.05}
    if kind == "groups":
        groups = {name: str(t % 2) for t, name in enumerate(names)}
        options |= {"regularizer": "mean", "groups": groups}
    elif kind == "no-ridge":
        options |= {"regularizer": "covariance", "ridge": 0.0}
    elif kind == "edges":
        edges = [(names[t], names[t // 2], 1.0 + t % 3) for t in range(tasks)]
        options |= {"regularizer": "graph", "graph": graph_from_edges(edges)}
    elif kind == "matrix":
        root = rng.normal(size=(tasks, 2))
        options |= {"regularizer": "graph", "graph": graph_from_matrix(root @ root.T, names[::-1])}
    job = Job(**options)
    return job, names, make_regularizer(job, names, weights), rng.normal(size=(tasks, weights))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [*KINDS, "mixed"])
def test_value_prox_and_conjugate_agree_with_cvxpy(kind, shape):
    job, names, regularizer, point = build(kind, *shape)
    w = cp.Variable(shape)
    cost, rules = penalty(job, names, w)
    best = minimum(0.3 * cost + cp.sum_squares(w - point) / 2, rules)
    z = regularizer.prox(point, 0.3)
    assert z == pytest.approx(w.value, abs=1e-3)
    assert 0.3 * regularizer.value(z) + ((z - point) ** 2).sum() / 2 == pytest.approx(best, 1e-6)
    conjugate = -minimum(cost - cp.sum(cp.multiply(point, w)), rules)
    assert regularizer.conjugate(point) == pytest.approx(conjugate, 1e-5)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 1), (40, 30)])
@pytest.mark.parametrize("kind", [*KINDS, "mixed"])
def test_fenchel_young_is_tight_at_the_prox_on_any_scale(kind, shape):
    _, _, regularizer, point = build(kind, *shape)
    for s in (point, 1e-8 * point, 1e8 * point, np.ones(shape), np.zeros(shape)):
        for tau in (1e-3, 1.0, 1e4):
            w = regularizer.prox(s, tau)
            v = (s - w) / tau
            both = regularizer.value(w) + regularizer.conjugate(v)
            assert both == pytest.approx(np.vdot(v, w), rel=1e-8, abs=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_metric_is_one_matrix_and_survives_a_checkpoint(kind, shape):
    job, names, regularizer, point = build(kind, *shape)
    regularizer.refit(np.zeros(shape))
    regularizer.refit(point)
    restored = make_regularizer(job, names, shape[1])
    restored.restore(regularizer.state())
    matrix, metric = regularizer.metric().apply(np.eye(shape[0])), restored.metric()
    assert metric.diagonal() == pytest.approx(matrix.diagonal())
    assert metric.row_sums() == pytest.approx(np.abs(matrix).sum(axis=1))
    assert restored.gradient(point) == pytest.approx(matrix @ point)
    # One Ω can only cost more than the best Ω does.
    assert np.vdot(point, matrix @ point) / 2 <= regularizer.conjugate(point) * (1 + 1e-12)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_reported_omega_gives_the_value(kind, shape):
    job, _, regularizer, w = build(kind, *shape)
    omega, ridge = regularizer.relationships(w).dense(), job.ridge
    if job.regularizer == "covariance":
        assert omega.trace() == pytest.approx(1)
        omega = np.linalg.pinv(omega, 1e-9)
    elif kind == "clustered":
        assert omega.trace() == pytest.approx(min(2, shape[0]))
        omega, ridge = np.linalg.inv(omega + job.eta * np.eye(shape[0])), 0
    elif kind == "local":
        ridge = 0
    expected = job.lam * np.vdot(w, omega @ w) + ridge * np.vdot(w, w)
    assert regularizer.value(w) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["edges", "matrix"])
def test_a_large_graph_gives_what_a_small_one_does(kind):
    job, names, small, point = build(kind, 30, 4)
    large = LargeGraph(job, names, 4)
    assert large.value(point) == pytest.approx(small.value(point))
    assert large.prox(point, 2.0) == pytest.approx(small.prox(point, 2.0), abs=1e-6)
    assert 1 - 1e-12 <= large.conjugate(point) / small.conjugate(point) <= 1 + 1e-8
    spare = np.diag(large.metric().row_sums()) - small.metric().apply(np.eye(30))
    assert np.linalg.eigvalsh(spare)[0] > -1e-9


def test_an_absent_device_takes_its_edges_with_it():
    laplacian = [[1, -1, 0], [-1, 3, -2], [0, -2, 2]]
    job = Job(regularizer="graph", lam=1.0, graph=graph_from_matrix(laplacian, "abc"))
    omega = make_regularizer(job, ["c", "new", "b"], 2).relationships(np.zeros((3, 2))).dense()
    assert omega.tolist() == [[2, 0, -2], [0, 0, 0], [-2, 0, 2]]


@pytest.mark.parametrize("kind", ["local", "mean", "groups", "covariance", "clustered", "edges"])
def test_memory_is_linear_in_the_fleet(kind):
    _, _, regularizer, w = build(kind, 10_000, 5)
    regularizer.conjugate(w)
    tracemalloc.start()
    regularizer.refit(regularizer.prox(w, 1.0))
    metric = regularizer.metric()
    assert np.vdot(w, metric.apply(w)) <= (metric.row_sums() @ w**2).sum() * (1 + 1e-9)
    relationships = regularizer.relationships(w)
    assert "omega" not in relationships.to_arrays()
    assert len(relationships.embedding()) == 10_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * w.nbytes

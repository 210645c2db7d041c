"""The softmax, against CVXPY and scikit-learn."""

import math

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

from fedmocha.core.job import Job
from fedmocha.core.losses import make_loss
from fedmocha.device_agent import softmax
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.refine import refine
from fedmocha.estimators import MultiTaskClassifier
from fedmocha.preprocessing.rows import Rows
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.arrays import table_of
from support.objectives import minimum, penalty
from support.planted import design
from support.tables import run_of

CLASSES = 3


def fleet_of(devices, rows, features, classes=CLASSES, spread=1.0, apart=0.3):
    random = np.random.default_rng(0)
    centres, fleet = spread * random.normal(size=(classes, features)), {}
    for t in range(devices):
        labels = random.permutation(np.arange(rows) % classes)
        own = centres + apart * random.normal(size=centres.shape)
        x = own[labels] + random.normal(size=(rows, features))
        fleet[f"d{t}"] = table_of(x, labels, columns={"y": {"kind": "category"}})
    return fleet


def labels_of(table):
    return np.asarray(table.target).astype(float).astype(int)


@pytest.mark.parametrize(
    "world", [World.instant(), World(drop=0.3, speed=3e5)], ids=["calm", "rough"]
)
@pytest.mark.parametrize("shape", [(3, 15, 2), (3, 6, 7)], ids=["tall", "wide"])
@pytest.mark.parametrize("regularizer", ["mixed", "mean", "covariance"])
def test_the_fleet_agrees_with_cvxpy(regularizer, shape, world):
    fleet = fleet_of(*shape)
    options = {"lam": 0.1, "ridge": 0.03, "shared": 0.02, "intercept_ridge": 0.05, "tol": 5e-5}
    job, size = Job(regularizer=regularizer, scale="none", **options), shape[2] + 1
    w = cp.Variable((len(fleet), CLASSES * size))
    cost, rules = penalty(job, list(fleet), w, CLASSES)
    for t, table in enumerate(fleet.values()):
        scores = design(table) @ cp.reshape(w[t], (CLASSES, size), order="C").T
        right = cp.sum(cp.multiply(np.eye(CLASSES)[labels_of(table)], scores))
        cost += (cp.sum(cp.log_sum_exp(scores, axis=1)) - right) / len(table)
    best, run = minimum(cost, rules), simulate(fleet, job, world)
    assert run.converged and run.job.loss == "softmax"
    assert run.primal == pytest.approx(best, rel=1e-4) and run.dual <= best * (1 + 1e-6)
    assert run.model().weights.reshape(w.shape) == pytest.approx(w.value, abs=0.03)
    assert all(device.last_error is None for device in run.devices.values())


def test_probabilities_are_a_multinomial_regressions():
    table = fleet_of(1, 90, 4)["d0"]
    options = {"regularizer": "local", "lam": 0.5, "weighting": "row", "scale": "none", "tol": 1e-8}
    model = MultiTaskClassifier(**options).fit(table.numbers, labels_of(table))
    oracle = LogisticRegression(fit_intercept=False, tol=1e-9).fit(design(table), labels_of(table))
    expected = oracle.predict_proba(design(table))
    assert model.predict_proba(table.numbers) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("layout", ["dense", "large", "sparse", "large sparse", "badly scaled"])
@pytest.mark.parametrize("shape", [(40, 6), (12, 30), (60, 300)])
@pytest.mark.parametrize("method", ["sweeps", "Newton", "both"])
def test_stopped_at_any_moment_it_is_feasible_and_no_worse(monkeypatch, method, layout, shape):
    monkeypatch.setattr(softmax, "_is_tall", lambda _: method == "Newton")
    if method == "both":
        monkeypatch.setattr(softmax, "_MOST_SWEEPS", 1)
    random = np.random.default_rng(1)
    x = random.normal(size=shape) * (random.random(shape) < 0.6)
    x[:, 0] *= 1000 if layout == "badly scaled" else 1
    if "large" in layout:
        monkeypatch.setattr(softmax, "_MOST_DIAGONALISED", 4)
    solver = softmax.SoftmaxSolver(Rows(sparse.csr_array(x) if "sparse" in layout else x))
    targets = 2 * np.eye(CLASSES)[random.integers(CLASSES, size=len(x))].T - 1
    weights = np.tile(random.random(len(x)) * (np.arange(len(x)) % 5 > 0), CLASSES)
    solver.pose(make_loss("softmax", 0), targets.reshape(1, -1), weights[None])
    centre, tau, alpha = (
        random.normal(size=(1, CLASSES * shape[1])),
        np.array([3.0]),
        np.zeros((1, weights.size)),
    )

    def value():
        v = solver.combine(alpha)[0]
        return solver.duals((0,), alpha)[0] - centre[0] @ v - tau[0] / 2 * v @ v

    values = [value()]
    for seconds in (0, 0, 1e4, 1e5, math.inf):
        meter = FlopMeter(1.0)
        meter.limit(seconds)
        limits = {"theta": 1e-8, "gap_tolerance": np.zeros(1), "max_passes": math.inf, "seed": 0}
        progress = solver.improve(alpha, (0,), centre, tau, meter=meter, **limits)
        feasible = alpha.copy()
        solver.make_feasible(feasible)
        assert feasible == pytest.approx(alpha, abs=1e-12)
        values.append(value())
    assert (np.diff(values) >= -1e-12).all() and (values[2] > 0 or layout == "badly scaled")
    u = centre + tau * progress.v
    primal = solver.losses((0,), solver.scores(u))[0] + tau[0] / 2 * progress.v[0] @ progress.v[0]
    assert progress.scores == pytest.approx(solver.scores(u), abs=1e-6)
    assert progress.solved and primal == pytest.approx(values[-1], rel=1e-4)


@pytest.mark.parametrize("tau", [1e-3, 1.0, 1e6])
def test_one_step_solves_a_row_however_stiff_it_is(monkeypatch, tau):
    """Rows at right angles are problems of their own, which the sweeps must finish unaided."""
    monkeypatch.setattr(softmax, "_Lockstep", None)
    random, classes = np.random.default_rng(0), 7
    solver, alpha = softmax.SoftmaxSolver(Rows(np.eye(20))), np.zeros((1, 20 * classes))
    members = np.eye(classes)[random.integers(classes, size=20)].T
    solver.pose(make_loss("softmax", 0), 2 * members.reshape(1, -1) - 1, np.ones(alpha.shape))
    centre = (random.normal(size=members.shape) * np.geomspace(0.1, 300, 20)).reshape(1, -1)
    meter = FlopMeter(1.0)
    meter.limit(math.inf)
    limits = {"theta": 1e-12, "gap_tolerance": np.zeros(1), "max_passes": math.inf, "seed": 0}
    progress = solver.improve(alpha, (0,), centre, np.array([tau]), meter=meter, **limits)
    chances = special.softmax(progress.scores.reshape(members.shape), axis=0)
    assert alpha.reshape(members.shape) == pytest.approx(members - chances, abs=1e-5)
    assert progress.passes[0] < 30


def test_a_large_preconditioner_is_not_changed_by_use():
    """From 256 kB, NumPy writes a product over an operand that nothing else seems to hold."""
    random = np.random.default_rng(0)
    rows = Rows(random.normal(size=(100, 120)))
    space = softmax._Coordinates(rows, softmax.Design(rows))
    inverse = space.inverse(np.ones((200, CLASSES, 1)), 1.0, np.float64)
    z = random.normal(size=(200, CLASSES, 100))
    for _ in range(2):
        product = inverse(z)
        assert np.allclose(product * (space.squares + 1), z)


def test_a_device_recognises_a_class_that_it_never_labelled():
    fleet = fleet_of(8, 120, 5, classes=4, spread=1.6)
    whole = fleet["d0"]
    fleet["d0"] = whole.take(np.flatnonzero(labels_of(whole) != 2))
    model, hidden = run_of(fleet).model(), whole.take(np.flatnonzero(labels_of(whole) == 2))
    own, mean = (np.mean(model.choices(model.scores(hidden, who)) == 2) for who in ("d0", None))
    assert own >= 0.9 * mean > 0.7


def test_identical_devices_with_many_classes_do_as_well_as_their_pooled_rows():
    fleet = fleet_of(11, 200, 20, classes=50, spread=0.9, apart=0)
    test = fleet.pop("d10")
    rows, labels = (np.concatenate(list(map(f, fleet.values()))) for f in (design, labels_of))
    pooled = LogisticRegressionCV(Cs=[0.03, 0.3, 3], cv=2, max_iter=300, scoring="neg_log_loss")
    pooled.fit(rows, labels)
    least = np.mean(pooled.predict(design(test)) != labels_of(test))
    model = run_of(fleet).model()
    errors = [np.mean(model.choices(model.scores(test, name)) != labels_of(test)) for name in fleet]
    assert np.mean(errors) <= 1.1 * least


def test_a_newcomer_refines_all_its_classes_together():
    fleet = fleet_of(5, 90, 4, apart=1.0)
    rows, model = fleet.pop("d4"), run_of(fleet, lam=0.01).model()
    own = refine(model, rows, "d4", FlopMeter(1e12))
    wrong = [np.mean(each.choices(each.scores(rows)) != labels_of(rows)) for each in (own, model)]
    assert wrong[0] < wrong[1]

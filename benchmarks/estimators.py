"""`fit` on a whole data set, in seconds of one core, with imports and compilation left out."""

import time
from functools import partial

import cvxpy as cp
import numpy as np
from sklearn.svm import LinearSVC

from benchmarks.data import HAR_SITTING, arrays, problems
from benchmarks.table import header, row
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor


def _seconds(fit):
    """The best of three, or of two where they take seconds."""

    def once():
        start = time.process_time()
        fit()
        return time.process_time() - start

    best = min(once(), once())
    return min(best, once()) if best < 1 else best


def _ours(kind, problem, x, y, owner):
    options = {name: problem[name] for name in ("loss", "regularizer")} | problem["parameters"]
    fitted = kind(scale="none", **options).fit(x, y, devices=owner)
    _check(fitted.result_["primal"], problem)


def _check(objective, problem):
    if abs(objective / problem["optimum"] - 1) > 1.001e-3:
        raise RuntimeError(f"{objective} is not the optimum, {problem['optimum']}")


def _separate_svcs(problem, x, y, owner):
    """Each device alone, with the same ridge. LIBLINEAR warns if it does not converge."""
    for device in np.unique(owner):
        own = owner == device
        c = 1 / (2 * problem["parameters"]["ridge"] * own.sum())
        LinearSVC(C=c, loss="hinge", tol=1e-3, max_iter=10**6, random_state=0).fit(x[own], y[own])


def _cvxpy(problem, x, y, owner, free_mean=False):
    """A mean that is a variable of its own keeps the problem sparse, and has the same optimum."""
    rows, devices = np.column_stack([x, np.ones(len(x)), y]), np.unique(owner)
    size = rows.shape[1] - 1
    w = cp.Variable((len(devices), size))
    mean = cp.Variable((1, size)) if free_mean else cp.mean(w, axis=0, keepdims=True)
    residuals = []
    for position, device in enumerate(devices):
        own = rows[owner == device]
        own = own / np.sqrt(2 * len(own))
        residuals.append(own[:, :-1] @ w[position] - own[:, -1])
    lam, ridge = (problem["parameters"][name] for name in ("lam", "ridge"))
    spread = w - np.ones((len(devices), 1)) @ mean
    penalty = lam * cp.sum_squares(spread) + ridge * cp.sum_squares(w)
    objective = cp.Minimize(cp.sum_squares(cp.hstack(residuals)) + penalty)
    _check(cp.Problem(objective).solve(cp.CLARABEL), problem)


def report():
    solved, (x, labels, owner) = problems(), arrays("har")
    har, school = (x, labels == HAR_SITTING, owner), arrays("school")
    classifier = partial(_ours, MultiTaskClassifier), solved["har-covariance"], *har
    regressor = partial(_ours, MultiTaskRegressor), solved["school-mean"], *school
    by_cvxpy = {"CVXPY, as defined": _cvxpy, "CVXPY, free mean": partial(_cvxpy, free_mean=True)}
    header("Data", "fedmocha, s", "Peer", "Peer, s", "Times faster")
    for name, (fit, *inputs), peers in (
        ("HAR", classifier, {"30 × LinearSVC": _separate_svcs}),
        ("School", regressor, by_cvxpy),
    ):
        ours = _seconds(partial(fit, *inputs))
        for peer, their_fit in peers.items():
            theirs = _seconds(partial(their_fit, *inputs))
            row(name, ours, peer, theirs, theirs / ours)

"""`fit` on a whole data set, in seconds of one core, with imports and compilation left out."""

import time
from functools import partial

import cvxpy as cp
import numpy as np
from sklearn.svm import LinearSVC

from benchmarks.data import HAR_SITTING, arrays, problems
from benchmarks.table import header, row
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor


def _seconds(fit, repeats=3):
    def once():
        start = time.process_time()
        fit()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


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


def _cvxpy(problem, x, y, owner):
    """With each device's rows reduced by QR and the mean as a variable, which is quickest."""
    rows, devices = np.column_stack([x, np.ones(len(x)), y]), np.unique(owner)
    size = rows.shape[1] - 1
    w, mean = cp.Variable((len(devices), size)), cp.Variable((1, size))
    residuals = []
    for position, device in enumerate(devices):
        own = rows[owner == device]
        reduced = np.linalg.qr(own / np.sqrt(2 * len(own)), "r")
        residuals.append(reduced[:, :-1] @ w[position] - reduced[:, -1])
    lam, ridge = (problem["parameters"][name] for name in ("lam", "ridge"))
    spread = w - np.ones((len(devices), 1)) @ mean
    penalty = lam * cp.sum_squares(spread) + ridge * cp.sum_squares(w)
    objective = cp.Minimize(cp.sum_squares(cp.hstack(residuals)) + penalty)
    _check(cp.Problem(objective).solve(cp.CLARABEL), problem)


def report():
    solved, (x, labels, owner) = problems(), arrays("har")
    har, school = (x, labels == HAR_SITTING, owner), arrays("school")
    header("Problem", "fedmocha, s", "Peer", "Peer, s", "Times faster")
    for name, kind, data, peer, fit in (
        ("har-covariance", MultiTaskClassifier, har, "30 × LinearSVC", _separate_svcs),
        ("school-mean", MultiTaskRegressor, school, "CVXPY with Clarabel", _cvxpy),
    ):
        ours = _seconds(partial(_ours, kind, solved[name], *data))
        theirs = _seconds(partial(fit, solved[name], *data))
        row(name, ours, peer, theirs, theirs / ours)

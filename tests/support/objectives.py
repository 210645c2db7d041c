"""The losses and regularizers written again in CVXPY, from their definitions, as an oracle."""

from dataclasses import replace

import cvxpy as cp
import numpy as np


def given_omega(job, names):
    """The fixed Ω of `mean` or `graph`, entry by entry."""
    if job.regularizer == "mean":
        labels = np.array([job.groups[name] if job.groups else "" for name in names])
        together = labels[:, None] == labels
        return np.eye(len(names)) - together / together.sum(axis=1)
    omega = np.zeros((len(names), len(names)))
    for i, j, weight in job.graph.entries:
        ends = [names.index(job.graph.names[end]) for end in (i, j)]
        if job.graph.laplacian:
            omega[np.ix_(ends, ends)] += weight * np.array([[1, -1], [-1, 1]])
        else:
            omega[tuple(ends)] = weight
    return omega


def quadratic(w, omega):
    values, basis = np.linalg.eigh(omega)
    return cp.sum_squares((basis * np.sqrt(np.maximum(values, 0))).T @ w)


def penalty(job, names, w, classes=1):
    """R(W) for a CVXPY expression, and the constraints on any variables that it brings in."""
    tasks = len(names)
    if job.regularizer in ("local", "global"):
        return job.lam * cp.sum_squares(w), []
    if job.regularizer == "clustered":
        omega = cp.Variable((tasks, tasks), symmetric=True)
        rules = [omega >> 0, omega << np.eye(tasks), cp.trace(omega) == min(job.clusters, tasks)]
        return job.lam * cp.matrix_frac(w, job.eta * np.eye(tasks) + omega), rules
    if job.regularizer == "mixed":
        apart, each = (np.eye(tasks) - 1 / tasks) @ w, w.shape[1] // classes
        level = np.diag(np.arange(w.shape[1]) % each == each - 1).astype(float)
        cost, rules = penalty(replace(job, regularizer="covariance"), names, apart - apart @ level)
        cost += job.shared * cp.sum_squares(w - apart)
        return cost + job.intercept_ridge * cp.sum_squares(apart @ level), rules
    ridge = job.ridge * cp.sum_squares(w)
    if job.regularizer == "covariance":
        omega = cp.Variable((tasks, tasks), PSD=True)
        return job.lam * cp.matrix_frac(w, omega) + ridge, [cp.trace(omega) == 1]
    return job.lam * quadratic(w, given_omega(job, list(names))) + ridge, []


def losses(name, width, scores, targets):
    """One loss a row."""
    if name == "hinge":
        return cp.pos(1 - cp.multiply(targets, scores))
    if name == "smooth-hinge":
        return cp.huber(cp.pos(1 - cp.multiply(targets, scores)), width) / (2 * width)
    if name in ("logistic", "softmax"):
        return cp.logistic(-cp.multiply(targets, scores))
    if name == "huber":
        return cp.huber(scores - targets, width) / 2
    return cp.square(scores - targets) / 2


def minimum(objective, rules=()):
    problem = cp.Problem(cp.Minimize(objective), list(rules))
    problem.solve(solver=cp.CLARABEL)
    assert problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE)
    return problem.value


def fleet_loss(fleet, job, models):
    """The losses of each device's rows under its model, whose last entry is the intercept."""
    width = job.huber_delta if job.loss == "huber" else job.smoothing
    return sum(
        cp.sum(losses(job.loss, width, table.numbers @ model[:-1] + model[-1], table.target))
        / (len(table) if job.weighting == "device" else 1)
        for table, model in zip(fleet.values(), models, strict=True)
    )


def optimum(fleet, job, fixed=None):
    """The least objective of an unscaled job or, given each device's model, its value there."""
    pooled = job.regularizer == "global"
    task_of = ["" if pooled else (job.tasks or {}).get(name, name) for name in fleet]
    tasks = list(dict.fromkeys(task_of))
    w = cp.Variable((len(tasks), next(iter(fleet.values())).numbers.shape[1] + 1))
    cost, rules = penalty(job, tasks, w)
    if fixed is not None:
        rules.append(w == fixed[[task_of.index(task) for task in tasks]])
    models = [w[tasks.index(task)] for task in task_of] if fixed is None else fixed
    return minimum(fleet_loss(fleet, job, models) + cost * (len(fleet) if pooled else 1), rules)

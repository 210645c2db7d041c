"""One row's terms under the softmax, whose dual variables are c·(y − p) for probabilities p.

A problem's arrays hold its classes end to end, each with `count` rows.
"""

from cython import bint, cfunc, declare, double, exceptval, inline, nogil, p_double, pointer, void
from cython.cimports.libc.math import INFINITY, exp, log

from fedmocha.kernels.source.access import add, dot
from fedmocha.kernels.source.arrays import Index
from fedmocha.kernels.source.structs import Problem, Rows

_LEAST_CHANCE = declare(double, 1e-300)
_CONVERGED = declare(double, 0.05)  # Newton's next step would be a thousandth of the way.


@inline
@cfunc
@nogil
@exceptval(check=False)
def _chance(problem: pointer[Problem], at: Index) -> float:
    chance: float = (problem.targets[at] > 0) - problem.alpha[at] / problem.weights[at]
    return chance if chance > _LEAST_CHANCE else _LEAST_CHANCE


@cfunc
@nogil
@exceptval(check=False)
def softmax_gap(problem: pointer[Problem], i: Index, count: Index) -> tuple[float, float]:
    """The row's share of the duality gap, and the size of the terms that it is summed from."""
    top: float = -INFINITY
    for k in range(problem.classes):
        top = max(top, problem.scores[k * count + i])
    total = entropy = behind = 0.0
    for k in range(problem.classes):
        chance, lead = _chance(problem, k * count + i), problem.scores[k * count + i] - top
        total += exp(lead)
        entropy -= chance * log(chance)
        behind -= chance * lead
    c = problem.weights[i]
    return c * (log(total) + behind - entropy), c * (1 + behind + entropy)


@cfunc
@nogil
@exceptval(check=False)
def _solve_chances(
    chances: p_double, logs: p_double, levels: p_double, classes: Index, stiffness: float
) -> void:
    """Newton's method on log p + stiffness·p = level − μ, with μ such that p sums to 1.

    Both sides are convex in log p, so every step ends at or above the root.
    """
    total = 1.0
    for _ in range(50):
        excess, ease = -1.0, 0.0
        for k in range(classes):
            rate = chances[k] / (1 + stiffness * chances[k])
            excess += chances[k] + rate * (levels[k] - logs[k] - stiffness * chances[k])
            ease += rate
        total = 0.0
        converged: bint = True
        for k in range(classes):
            old, spring = chances[k], stiffness * chances[k]
            miss = levels[k] - excess / ease - logs[k] - spring
            change = miss / (1 + spring)
            if change > 0.5:
                change = min(change, log(1 + miss / spring), -logs[k])
            logs[k] += change
            chances[k] = exp(logs[k])
            total += chances[k]
            matters: float = min(10 * (1 + stiffness) * max(old, chances[k]), 1.0)
            converged &= abs(change) * matters < _CONVERGED
        if converged:
            break
    shift = log(total)
    for k in range(classes):
        chances[k] /= total
        logs[k] -= shift


@cfunc
@nogil
@exceptval(check=False)
def softmax_step(
    rows: pointer[Rows], problem: pointer[Problem], i: Index, tau: float, room: p_double
) -> float:
    """Move all of the row's classes to their best, if that gains anything, and return the gain.
    `room` has `SOFTMAX_ROOM` numbers for each class."""
    count, classes, c = rows.count, problem.classes, problem.weights[i]
    stiffness = tau * c * rows.norms[i]
    old, scores, levels = room, room + classes, room + 2 * classes
    chances, logs = room + 3 * classes, room + 4 * classes
    gain = 0.0
    for k in range(classes):
        old[k] = chances[k] = _chance(problem, k * count + i)
        logs[k] = log(old[k])
        scores[k] = dot(rows, i, problem.model + k * rows.width)
        levels[k] = scores[k] + stiffness * old[k]
        gain += old[k] * logs[k]
    _solve_chances(chances, logs, levels, classes, stiffness)
    others: float = 0.0
    for k in range(classes):
        change = chances[k] - old[k]
        gain += change * (scores[k] - 0.5 * stiffness * change) - chances[k] * logs[k]
        others += chances[k] * (problem.targets[k * count + i] < 0)
    if not gain > 0:
        return 0.0
    for k in range(classes):
        at = k * count + i
        new = c * (others if problem.targets[at] > 0 else -chances[k])
        add(rows, i, tau * (new - problem.alpha[at]), problem.model + k * rows.width)
        problem.alpha[at] = new
    return c * gain

"""One row's terms under the softmax, whose dual variables are c·(y − p) for probabilities p.

A problem's arrays hold its classes end to end, each with `count` rows.
"""

import math

from fedmocha.core.arrays import Array
from fedmocha.device_agent.solver.kernels.access import add, dot
from fedmocha.device_agent.solver.kernels.jit import inlined
from fedmocha.device_agent.solver.state import RowLayout, Subproblem

_TINY = 1e-300
_CONVERGED = 0.05  # Newton's next step would be a thousandth of the way.
ROOM = 5
"""The numbers of scratch that `step` needs for each class."""


@inlined
def _chance(problem: Subproblem, at: int) -> float:
    chance: float = (problem.targets[at] > 0) - problem.alpha[at] / problem.weights[at]
    return chance if chance > _TINY else _TINY


@inlined
def gap(problem: Subproblem, i: int, count: int) -> tuple[float, float]:
    """The row's share of the duality gap, and the size of the terms that it is summed from."""
    top = -math.inf
    for at in range(i, len(problem.alpha), count):
        top = problem.scores[at] if problem.scores[at] > top else top
    total = entropy = behind = 0.0
    for at in range(i, len(problem.alpha), count):
        chance, lead = _chance(problem, at), problem.scores[at] - top
        total += math.exp(lead)
        entropy -= chance * math.log(chance)
        behind -= chance * lead
    c = problem.weights[i]
    return c * (math.log(total) + behind - entropy), c * (1 + behind + entropy)


@inlined
def _solve_chances(chances: Array, logs: Array, levels: Array, stiffness: float) -> None:
    """Newton's method on log p + stiffness·p = level − μ, with μ such that p sums to 1.

    Both sides are convex in log p, so every step ends at or above the root.
    """
    total = 1.0
    for _ in range(50):
        excess, ease = -1.0, 0.0
        for k in range(len(logs)):
            rate = chances[k] / (1 + stiffness * chances[k])
            excess += chances[k] + rate * (levels[k] - logs[k] - stiffness * chances[k])
            ease += rate
        total, converged = 0.0, True
        for k in range(len(logs)):
            old, spring = chances[k], stiffness * chances[k]
            miss = levels[k] - excess / ease - logs[k] - spring
            change = miss / (1 + spring)
            if change > 0.5:
                change = min(change, math.log(1 + miss / spring), -logs[k])
            logs[k] += change
            chances[k] = math.exp(logs[k])
            total += chances[k]
            matters = min(10 * (1 + stiffness) * max(old, chances[k]), 1.0)
            converged &= abs(change) * matters < _CONVERGED
        if converged:
            break
    shift = math.log(total)
    for k in range(len(logs)):
        chances[k] /= total
        logs[k] -= shift


@inlined
def step(
    rows: RowLayout, norms: Array, problem: Subproblem, i: int, tau: float, room: Array
) -> float:
    """Move all of the row's classes to their best, if that gains anything, and return the gain."""
    count, c = len(norms), problem.weights[i]
    classes = len(problem.alpha) // count
    width, stiffness = len(problem.model) // classes, tau * c * norms[i]
    old, scores, levels = room[:classes], room[classes : 2 * classes], room[2 * classes :]
    chances, logs = room[3 * classes : 4 * classes], room[4 * classes : 5 * classes]
    gain = 0.0
    for k in range(classes):
        old[k] = chances[k] = _chance(problem, k * count + i)
        logs[k] = math.log(old[k])
        scores[k] = dot(rows, i, problem.model[k * width : (k + 1) * width])
        levels[k] = scores[k] + stiffness * old[k]
        gain += old[k] * logs[k]
    _solve_chances(chances, logs, levels, stiffness)
    others = 0.0
    for k in range(classes):
        change = chances[k] - old[k]
        gain += change * (scores[k] - 0.5 * stiffness * change) - chances[k] * logs[k]
        others += chances[k] * (problem.targets[k * count + i] < 0)
    if not gain > 0:
        return 0.0
    for k in range(classes):
        at = k * count + i
        new = c * (others if problem.targets[at] > 0 else -chances[k])
        add(rows, i, tau * (new - problem.alpha[at]), problem.model[k * width : (k + 1) * width])
        problem.alpha[at] = new
    return float(c * gain)

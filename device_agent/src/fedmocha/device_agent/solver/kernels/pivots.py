"""An active-set method: Newton steps on the free rows, with a Cholesky factor kept up to date.

The factor is the upper triangular R with R'R = tau·XX' + curvature/c over the factored rows.
Beside it lies `pull`, for which R'pull is the descent direction of the dual on those rows, so
that a Newton step is one back-substitution. Every step stops at the first bound that it meets.
"""

import math
from typing import Any

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.kernels.access import accumulate, add, dot, inner
from fedmocha.device_agent.solver.kernels.jit import inlined, vectorised
from fedmocha.device_agent.solver.kernels.terms import bounds, clip
from fedmocha.device_agent.solver.state import PIVOT, SETTLE, SURVEY, RowLayout, Scratch, Subproblem

# Added to the diagonal, relative to it. A row that depends on the others then gets a long step
# that leaves the model alone and ends on a bound, where some row leaves the factor.
_RIDGE = 1e-12
_DEPENDENT = 1e3 * _RIDGE
_PULL, _STEP, _APPLIED = -1, -2, -3


@inlined
def _descent(loss: Loss, problem: Subproblem, i: int, score: float) -> float:
    """Minus the dual's derivative along row i's variable."""
    slack: float = problem.targets[i] - loss.curvature * problem.alpha[i] / problem.weights[i]
    return slack - score


@inlined
def _append(
    rows: RowLayout,
    loss: Loss,
    problem: Subproblem,
    state: Any,
    scratch: Scratch,
    i: int,
    least: float,
) -> bool:
    """Add row i to the factor, unless its pivot falls below `least` times its diagonal."""
    factor, size = scratch.factor, state.factored
    members, column = scratch.rows[len(problem.alpha) :], factor[_STEP]
    members[size] = i
    add(rows, i, 1.0, scratch.probe)
    for at in range(size + 1):
        column[at] = state.tau * dot(rows, members[at], scratch.probe)
    add(rows, i, -1.0, scratch.probe)
    state.work += size * (rows.dot_flops + size) + 2 * rows.add_flops

    diagonal = column[size] + loss.curvature / problem.weights[i]
    pivot, pull = diagonal, _descent(loss, problem, i, dot(rows, i, problem.model))
    for at in range(size):
        entry = column[at] / factor[at, at]
        accumulate(-entry, factor[at][at + 1 : size], column[at + 1 :])
        factor[at, size] = entry
        pivot -= entry * entry
        pull -= entry * factor[_PULL, at]
    if pivot < least * diagonal:
        return False
    # An all-zero row has no diagonal to be relative to.
    root = math.sqrt((pivot if pivot > 0 else 0.0) + _RIDGE * diagonal + 1e-200)
    factor[size, size] = root
    factor[_PULL, size] = pull / root
    factor[_APPLIED, size] = problem.alpha[i]
    state.factored += 1
    return True


@vectorised
def _rotate(cosine: float, sine: float, upper: Array, lower: Array) -> None:
    for j in range(len(upper)):
        above, below = upper[j], lower[j]
        upper[j] = cosine * above + sine * below
        lower[j] = cosine * below - sine * above


@vectorised
def _shift(values: Array) -> None:
    for j in range(len(values) - 1):
        values[j] = values[j + 1]


@inlined
def _remove(factor: Array, size: int, gone: int) -> None:
    """Take a column out of the factor, and rotate what follows back into a triangle."""
    for at in range(size):
        _shift(factor[at][(gone if at <= gone else at - 1) : size])
    _shift(factor[_APPLIED][gone:size])
    pull = factor[_PULL]
    for at in range(gone, size - 1):
        above, below = factor[at, at], factor[at + 1, at]
        length = math.sqrt(above * above + below * below)
        cosine, sine = above / length, below / length
        _rotate(cosine, sine, factor[at][at : size - 1], factor[at + 1][at : size - 1])
        _rotate(cosine, sine, pull[at : at + 1], pull[at + 1 : at + 2])


@inlined
def newton_steps(
    rows: RowLayout, loss: Loss, problem: Subproblem, state: Any, scratch: Scratch, until: float
) -> None:
    """Step towards the best values of the factored rows, shedding each that meets a bound."""
    factor, members = scratch.factor, scratch.rows[len(problem.alpha) :]
    pull, step, applied = factor[_PULL], factor[_STEP], factor[_APPLIED]
    while True:
        size, length, blocked, edge, promise = state.factored, 1.0, -1, 0.0, 0.0
        for back in range(size):
            at = size - 1 - back
            known = inner(factor[at][at + 1 : size], step[at + 1 :])
            step[at] = (pull[at] - known) / factor[at, at]
            promise += pull[at] * pull[at]
            i = members[at]
            low, high = bounds(loss, problem.targets[i], problem.weights[i])
            bound = high if step[at] > 0 else low
            if abs(bound - problem.alpha[i]) < length * abs(step[at]):
                length, blocked, edge = (bound - problem.alpha[i]) / step[at], at, bound
        for at in range(size):
            i = members[at]
            low, high = bounds(loss, problem.targets[i], problem.weights[i])
            moved = clip(problem.alpha[i] + length * step[at], low, high)
            problem.alpha[i] = edge if at == blocked else moved
            pull[at] *= 1 - length
        state.gain += promise * length * (1 - 0.5 * length)
        state.work += size * (size + 16) + 3 * (size - blocked) ** 2 * (blocked >= 0)

        # The model hears of a row's move only when the row leaves or the steps end.
        last = blocked < 0 or state.work >= until
        for at in range(0 if last else blocked, size if last else blocked + 1):
            member = members[at]
            add(rows, member, state.tau * (problem.alpha[member] - applied[at]), problem.model)
            applied[at] = problem.alpha[member]
            state.work += rows.add_flops
        if blocked < 0:
            state.stage = PIVOT
        else:
            _remove(factor, size, blocked)
            for at in range(blocked, size - 1):
                members[at] = members[at + 1]
            state.factored -= 1
        if last:
            return


@inlined
def resume(loss: Loss, problem: Subproblem, state: Any, scratch: Scratch) -> None:
    """After a survey: renew `pull`, and strike the factored rows off the working list."""
    factor, size, working = scratch.factor, state.factored, scratch.rows
    members, pull = working[len(problem.alpha) :], factor[_PULL]
    for at in range(size):
        i = members[at]
        pull[at] = _descent(loss, problem, i, problem.scores[i])
        # The survey's list is sorted, and a row is struck by negating it.
        low, high = 0, state.active
        while low < high:
            middle = (low + high) >> 1
            listed = working[middle]
            if (listed if listed >= 0 else -1 - listed) < i:
                low = middle + 1
            else:
                high = middle
        if low < state.active and working[low] == i:
            working[low] = -1 - i
    for at in range(size):
        pull[at] /= factor[at, at]
        accumulate(-pull[at], factor[at][at + 1 : size], pull[at + 1 :])
    kept = 0
    for at in range(state.active):
        working[kept] = working[at]
        kept += working[at] >= 0
    state.active = kept
    state.work += size * size


@inlined
def factorise(
    rows: RowLayout, loss: Loss, problem: Subproblem, state: Any, scratch: Scratch, until: float
) -> None:
    """Move the free rows from the working list into the factor, as far as they are independent."""
    working, room = scratch.rows, scratch.factor.shape[1]
    while state.cursor < state.active and state.factored < room:
        i = working[state.cursor]
        low, high = bounds(loss, problem.targets[i], problem.weights[i])
        if low < problem.alpha[i] < high and _append(
            rows, loss, problem, state, scratch, i, _DEPENDENT
        ):
            state.active -= 1
            working[state.cursor] = working[state.active]
        else:
            state.cursor += 1
        if state.work >= until:
            return
    state.cursor, state.stage = 0, SETTLE


@inlined
def pivot(
    rows: RowLayout, norms: Array, loss: Loss, problem: Subproblem, state: Any, scratch: Scratch
) -> None:
    """Free the most wrongly placed of the next few working rows."""
    working = scratch.rows
    chosen, most = -1, 0.0
    # Spend about as much on choosing a row as on moving it.
    looks = 4 + state.factored * (rows.add_flops + state.factored) / (rows.dot_flops + 16)
    at = state.cursor if state.cursor < state.active else 0
    while at < state.active and (looks > 0 or chosen < 0):
        i = working[at]
        descent = _descent(loss, problem, i, dot(rows, i, problem.model))
        low, high = bounds(loss, problem.targets[i], problem.weights[i])
        state.work += rows.dot_flops + 16
        looks -= 1
        if descent == 0 or problem.alpha[i] == (high if descent > 0 else low):
            state.active -= 1
            working[at] = working[state.active]
            continue
        if chosen < 0 or abs(descent) > most:
            chosen, most = at, abs(descent)
        at += 1
    state.cursor = at
    if (
        state.active == 0
        or state.work >= state.stage_ends
        or state.factored == len(scratch.factor[0])
    ):
        state.stage = SURVEY
    elif chosen >= 0:
        _append(rows, loss, problem, state, scratch, working[chosen], -math.inf)
        state.active -= 1
        working[chosen] = working[state.active]
        state.stage = SETTLE

"""An active-set method: Newton steps on the free rows, with a Cholesky factor kept up to date.

The factor is the upper triangular R with R'R = tau·XX' + curvature/c over the factored rows.
Beside it lies `pull`, for which R'pull is the descent direction of the dual on those rows, so
that a Newton step is one back-substitution. Every step stops at the first bound that it meets.
"""

from cython import bint, cfunc, declare, double, exceptval, inline, nogil, p_double, pointer, void
from cython.cimports.libc.math import INFINITY, sqrt

from fedmocha.kernels.source.access import accumulate, add, dot, inner
from fedmocha.kernels.source.arrays import Index
from fedmocha.kernels.source.structs import (
    PIVOT,
    SETTLE,
    SURVEY,
    Loss,
    Problem,
    Rows,
    Scratch,
    State,
)
from fedmocha.kernels.source.terms import bounds, clip

# Added to the diagonal, relative to it. A row that depends on the others then gets a long step
# that leaves the model alone and ends on a bound, where some row leaves the factor.
_RIDGE = declare(double, 1e-12)
_DEPENDENT = declare(double, 1e3 * _RIDGE)


@inline
@cfunc
@nogil
@exceptval(check=False)
def _line(scratch: pointer[Scratch], at: Index) -> p_double:
    """One row of the factor."""
    return scratch.factor + at * scratch.room


@inline
@cfunc
@nogil
@exceptval(check=False)
def _descent(loss: Loss, problem: pointer[Problem], i: Index, score: float) -> float:
    """Minus the dual's derivative along row i's variable."""
    return problem.targets[i] - loss.curvature * problem.alpha[i] / problem.weights[i] - score


@cfunc
@nogil
@exceptval(check=False)
def _append(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    i: Index,
    least: float,
) -> bint:
    """Add row i to the factor, unless its pivot falls below `least` times its diagonal."""
    size, members, column = state.factored, scratch.members, scratch.step
    members[size] = i
    add(rows, i, 1.0, scratch.probe)
    for at in range(size + 1):
        column[at] = state.tau * dot(rows, members[at], scratch.probe)
    add(rows, i, -1.0, scratch.probe)
    state.work += size * (rows.dot_flops + size) + 2 * rows.add_flops

    diagonal = column[size] + loss.curvature / problem.weights[i]
    remainder, pull = diagonal, _descent(loss, problem, i, dot(rows, i, problem.model))
    for at in range(size):
        line = _line(scratch, at)
        entry = column[at] / line[at]
        accumulate(-entry, line + at + 1, column + at + 1, size - at - 1)
        line[size] = entry
        remainder -= entry * entry
        pull -= entry * scratch.pull[at]
    if remainder < least * diagonal:
        return False
    # An all-zero row has no diagonal to be relative to.
    root = sqrt((remainder if remainder > 0 else 0.0) + _RIDGE * diagonal + 1e-200)
    _line(scratch, size)[size] = root
    scratch.pull[size] = pull / root
    scratch.applied[size] = problem.alpha[i]
    state.factored += 1
    return True


@cfunc
@nogil
@exceptval(check=False)
def _rotate(cosine: float, sine: float, upper: p_double, lower: p_double, length: Index) -> void:
    for j in range(length):
        above, below = upper[j], lower[j]
        upper[j] = cosine * above + sine * below
        lower[j] = cosine * below - sine * above


@cfunc
@nogil
@exceptval(check=False)
def _close_up(values: p_double, gone: Index, size: Index) -> void:
    for j in range(gone, size - 1):
        values[j] = values[j + 1]


@cfunc
@nogil
@exceptval(check=False)
def _remove(scratch: pointer[Scratch], size: Index, gone: Index) -> void:
    """Take a column out of the factor, and rotate what follows back into a triangle."""
    for at in range(size):
        _close_up(_line(scratch, at), gone if at <= gone else at - 1, size)
    _close_up(scratch.applied, gone, size)
    for at in range(gone, size - 1):
        upper, lower = _line(scratch, at) + at, _line(scratch, at + 1) + at
        length = sqrt(upper[0] * upper[0] + lower[0] * lower[0])
        cosine, sine = upper[0] / length, lower[0] / length
        _rotate(cosine, sine, upper, lower, size - 1 - at)
        _rotate(cosine, sine, scratch.pull + at, scratch.pull + at + 1, 1)
        scratch.members[at] = scratch.members[at + 1]


@cfunc
@nogil
@exceptval(check=False)
def newton_steps(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    until: float,
) -> void:
    """Step towards the best values of the factored rows, shedding each that meets a bound."""
    members, pull, step, applied = scratch.members, scratch.pull, scratch.step, scratch.applied
    while True:
        size, length, edge, promise = state.factored, 1.0, 0.0, 0.0
        blocked: Index = -1
        for at in reversed(range(size)):
            line = _line(scratch, at)
            known = inner(line + at + 1, step + at + 1, size - at - 1)
            step[at] = (pull[at] - known) / line[at]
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
        last: bint = blocked < 0 or state.work >= until
        for at in range(0 if last else blocked, size if last else blocked + 1):
            member = members[at]
            add(rows, member, state.tau * (problem.alpha[member] - applied[at]), problem.model)
            applied[at] = problem.alpha[member]
            state.work += rows.add_flops
        if blocked < 0:
            state.stage = PIVOT
        else:
            _remove(scratch, size, blocked)
            state.factored -= 1
        if last:
            return


@cfunc
@nogil
@exceptval(check=False)
def resume(
    loss: Loss, problem: pointer[Problem], state: pointer[State], scratch: pointer[Scratch]
) -> void:
    """After a survey: renew `pull`, and strike the factored rows off the working list."""
    size, working, pull = state.factored, scratch.working, scratch.pull
    for at in range(size):
        i = scratch.members[at]
        pull[at] = _descent(loss, problem, i, problem.scores[i])
        # The survey's list is sorted, and a row is struck by negating it.
        low: Index = 0
        high: Index = state.active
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
        line = _line(scratch, at)
        pull[at] /= line[at]
        accumulate(-pull[at], line + at + 1, pull + at + 1, size - at - 1)
    kept: Index = 0
    for at in range(state.active):
        working[kept] = working[at]
        kept += working[at] >= 0
    state.active = kept
    state.work += size * size


@cfunc
@nogil
@exceptval(check=False)
def factorise(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    until: float,
) -> void:
    """Move the free rows from the working list into the factor, as far as they are independent."""
    working = scratch.working
    while state.cursor < state.active and state.factored < scratch.room:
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


@cfunc
@nogil
@exceptval(check=False)
def pivot(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
) -> void:
    """Free the most wrongly placed of the next few working rows."""
    working, most = scratch.working, 0.0
    chosen: Index = -1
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
    if state.active == 0 or state.work >= state.stage_ends or state.factored == scratch.room:
        state.stage = SURVEY
    elif chosen >= 0:
        _append(rows, loss, problem, state, scratch, working[chosen], -INFINITY)
        state.active -= 1
        working[chosen] = working[state.active]
        state.stage = SETTLE

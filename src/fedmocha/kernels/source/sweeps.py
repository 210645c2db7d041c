"""Coordinate descent over the rows that are out of place, and the survey that finds them."""

from cython import (
    bint,
    cast,
    cfunc,
    declare,
    double,
    exceptval,
    inline,
    nogil,
    pointer,
    ulonglong,
    void,
)

from fedmocha.kernels.source.access import add, dot
from fedmocha.kernels.source.arrays import Index
from fedmocha.kernels.source.simplex import softmax_gap, softmax_step
from fedmocha.kernels.source.structs import (
    DONE,
    ENTROPY_FLOPS,
    SURVEY,
    VISIT_FLOPS,
    Loss,
    Problem,
    Rows,
    Scratch,
    State,
)
from fedmocha.kernels.source.terms import best_alpha, bounds, conjugate, decrease, loss_value

_ROUNDING = declare(double, 1e-15)
_PATIENCE = declare(Index, 4)
_WAITING_SHARE = declare(double, 0.3)  # The share of the allowed gap that waiting rows may hold.
# Knuth's 64-bit linear congruential generator.
_MULTIPLIER = declare(ulonglong, 6364136223846793005)
_INCREMENT = declare(ulonglong, 1442695040888963407)


@inline
@cfunc
@nogil
@exceptval(check=False)
def visit_flops(rows: pointer[Rows], loss: Loss) -> float:
    return rows.dot_flops + (ENTROPY_FLOPS if loss.entropy else VISIT_FLOPS)


@cfunc
@nogil
@exceptval(check=False)
def survey(
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    count: Index,
) -> void:
    """Prove a duality gap from fresh scores, and list the rows that may have to move."""
    working = scratch.working
    gap: float = 0.0
    scale: float = 0.0
    active: Index = 0
    free: Index = 0
    for i in range(count):
        y, c, alpha = problem.targets[i], problem.weights[i], problem.alpha[i]
        if c == 0:
            continue
        if loss.joint:
            own, size = softmax_gap(problem, i, count)
            inside: bint = True
        else:
            primal, dual = loss_value(loss, y, c, problem.scores[i]), conjugate(loss, y, c, alpha)
            own, size = primal + dual + alpha * problem.scores[i], primal + abs(dual)
            low, high = bounds(loss, y, c)
            inside = low < alpha < high
        gap += own
        scale += size
        free += inside
        working[active] = i
        if loss.entropy:
            scratch.probe[active] = own
        active += inside or own > _ROUNDING * size

    enough: float = max(state.gap_tolerance, state.theta * (gap + state.gain))
    if loss.entropy:
        # No row ever rests on a bound, but most are so near their best that they can wait.
        listed, active = active, 0
        for at in range(listed):
            working[active] = working[at]
            active += scratch.probe[at] * listed > _WAITING_SHARE * enough
    idle: bint = state.gain - state.surveyed_gain <= _ROUNDING * scale
    state.stalls = state.stalls + 1 if idle and gap >= state.least_gap else 0
    if gap < state.least_gap:
        state.least_gap = gap
    state.gap = gap if gap > 0 else 0.0
    state.surveyed_gain = state.gain
    state.active, state.free, state.cursor = active, free, 0
    possible: bint = active > 0 and gap > _ROUNDING * scale and state.stalls < _PATIENCE
    state.stage = SURVEY if gap > enough and possible else DONE


@inline
@cfunc
@nogil
@exceptval(check=False)
def _draw(state: pointer[State], count: ulonglong) -> Index:
    """A number below `count`."""
    state.random = state.random * _MULTIPLIER + _INCREMENT
    return cast(Index, ((state.random >> 32) * count) >> 32)


@cfunc
@nogil
@exceptval(check=False)
def sweep(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    until: float,
) -> void:
    """Step on the working rows in random order, dropping those that rest on a bound."""
    working = scratch.working
    while True:
        at = state.cursor
        other = at + _draw(state, state.active - at)
        i = working[other]
        working[other] = working[at]
        working[at] = i

        if loss.joint:
            gain = softmax_step(rows, problem, i, state.tau, scratch.probe)
            moved: bint = gain > 0
        else:
            y, c, old = problem.targets[i], problem.weights[i], problem.alpha[i]
            score, stiffness = dot(rows, i, problem.model), state.tau * rows.norms[i]
            new = best_alpha(loss, y, c, old, score, stiffness)
            gain, moved = -0.5 * stiffness * (new - old) ** 2, new != old
            if moved:
                problem.alpha[i] = new
                add(rows, i, state.tau * (new - old), problem.model)
                gain += decrease(loss, y, c, old, new, score)
        state.work += problem.classes * (visit_flops(rows, loss) + moved * rows.add_flops)
        if moved:
            state.gain += gain
            state.cursor += 1
        else:
            state.active -= 1
            working[at] = working[state.active]

        if state.cursor >= state.active:
            state.cursor = 0
            if state.active == 0 or state.work >= state.stage_ends:
                state.stage = SURVEY
                return
        if state.work >= until:
            return

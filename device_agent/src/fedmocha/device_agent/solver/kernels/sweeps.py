"""Coordinate descent over the rows that are out of place, and the survey that finds them."""

from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.kernels import simplex
from fedmocha.device_agent.solver.kernels.access import add, dot
from fedmocha.device_agent.solver.kernels.jit import inlined
from fedmocha.device_agent.solver.kernels.terms import best, bounds, conjugate, decrease, value
from fedmocha.device_agent.solver.state import (
    DONE,
    ENTROPY_FLOPS,
    SURVEY,
    VISIT_FLOPS,
    RowLayout,
    Scratch,
    Subproblem,
)

_ROUNDING = 1e-15
_PATIENCE = 4
_WAITING_SHARE = 0.3  # The share of the allowed gap that waiting rows may hold.


@inlined
def visit_flops(rows: RowLayout, loss: Loss) -> float:
    return rows.dot_flops + (ENTROPY_FLOPS if loss.entropy else VISIT_FLOPS)


@inlined
def survey(loss: Loss, problem: Subproblem, state: Any, scratch: Scratch, count: int) -> None:
    """Prove a duality gap from fresh scores, and list the rows that may have to move."""
    working, gap, scale = scratch.rows, 0.0, 0.0
    active = free = 0
    for i in range(count):
        y, c, alpha = problem.targets[i], problem.weights[i], problem.alpha[i]
        if c == 0:
            continue
        if loss.joint:
            (own, size), inside = simplex.gap(problem, i, count), True
        else:
            primal, dual = value(loss, y, c, problem.scores[i]), conjugate(loss, y, c, alpha)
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

    enough = max(state.gap_tolerance, state.theta * (gap + state.gain))
    if loss.entropy:
        # No row ever rests on a bound, but most are so near their best that they can wait.
        listed, active = active, 0
        for at in range(listed):
            working[active] = working[at]
            active += scratch.probe[at] * listed > _WAITING_SHARE * enough
    idle = state.gain - state.surveyed_gain <= _ROUNDING * scale
    state.stalls = state.stalls + 1 if idle and gap >= state.least_gap else 0
    if gap < state.least_gap:
        state.least_gap = gap
    state.gap = gap if gap > 0 else 0.0
    state.surveyed_gain = state.gain
    state.active, state.free, state.cursor = active, free, 0
    possible = active > 0 and gap > _ROUNDING * scale and state.stalls < _PATIENCE
    state.stage = SURVEY if gap > enough and possible else DONE


@inlined
def _draw(state: Any, count: int) -> int:
    """A number below `count`, from Knuth's 64-bit linear congruential generator."""
    state.random = state.random * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return int(np.int64(((state.random >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)))


@inlined
def sweep(
    rows: RowLayout,
    norms: Array,
    loss: Loss,
    problem: Subproblem,
    state: Any,
    scratch: Scratch,
    until: float,
) -> None:
    """Step on the working rows in random order, dropping those that rest on a bound."""
    working, classes = scratch.rows, len(problem.alpha) // len(norms)
    while True:
        at = state.cursor
        other = at + _draw(state, state.active - at)
        i = working[other]
        working[other] = working[at]
        working[at] = i

        if loss.joint:
            gain = simplex.step(rows, norms, problem, i, state.tau, scratch.probe)
            moved = gain > 0
        else:
            y, c, old = problem.targets[i], problem.weights[i], problem.alpha[i]
            score, stiffness = dot(rows, i, problem.model), state.tau * norms[i]
            new = best(loss, y, c, old, score, stiffness)
            gain, moved = -0.5 * stiffness * (new - old) ** 2, new != old
            if moved:
                problem.alpha[i] = new
                add(rows, i, state.tau * (new - old), problem.model)
                gain += decrease(loss, y, c, old, new, score)
        state.work += classes * (visit_flops(rows, loss) + moved * rows.add_flops)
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

"""The kernels that Python calls. Numba checks their arguments' types, but no index."""

import math
from typing import Any

from numba import from_dtype, typeof, types

from fedmocha.core.arrays import Array, Floats
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.kernels import pivots, sweeps, terms
from fedmocha.device_agent.solver.kernels.access import combine_four, dot, score_four
from fedmocha.device_agent.solver.kernels.jit import borrow, entry, inlined
from fedmocha.device_agent.solver.state import (
    DONE,
    FACTOR,
    PIVOT,
    SETTLE,
    SOLVER_STATE,
    SURVEY,
    SWEEP,
    RowLayout,
    Scratch,
    Subproblem,
)

Plain = tuple[Any, ...]
"""A named tuple without its names, which numba would take microseconds to check."""


def given(dtype: Any, dimensions: int = 1) -> Any:
    """The type of an array that is only read, and so may be read-only."""
    return types.Array(dtype, dimensions, "C", readonly=True)


_REAL, _WHOLE = types.float64, types.int64
_VECTOR, _MATRIX, _GIVEN = _REAL[::1], _REAL[:, ::1], given(_REAL)
_DENSE = given(_REAL, 2), given(types.float32, 2)
_PRODUCTS = [(matrix, given(_REAL, 2), _MATRIX) for matrix in _DENSE]
# An array of one state, since a bare record takes far longer to pass.
_SOLVER_STATES = from_dtype(SOLVER_STATE)[::1]
LOSS = typeof(tuple(Loss(0.0, 1.0)))
LAYOUT = types.Tuple(
    (_WHOLE, _REAL, _REAL, *_DENSE, _GIVEN, given(types.int32), given(_WHOLE), _GIVEN)
)
_PROBLEM = types.Tuple((_GIVEN, _GIVEN, _VECTOR, _VECTOR, _VECTOR))
SCRATCH = types.Tuple((_WHOLE[::1], _MATRIX, _VECTOR))


@entry(*_PRODUCTS)
def score(matrix: Floats, models: Array, scores: Array) -> None:
    matrix, models, scores = borrow(matrix), borrow(models), borrow(scores)
    for i in range(0, len(matrix), 4):
        for j in range(len(models)):
            score_four(matrix, i, len(matrix), models[j], scores[j])


@entry(*_PRODUCTS)
def combine(matrix: Floats, alpha: Array, sums: Array) -> None:
    matrix, alpha, sums = borrow(matrix), borrow(alpha), borrow(sums)
    for i in range(0, len(matrix), 4):
        for j in range(len(alpha)):
            combine_four(matrix, i, len(matrix), alpha[j], sums[j])


@entry((LOSS, _GIVEN, _GIVEN, _GIVEN, types.boolean))
def total(shape: Plain, targets: Array, weights: Array, points: Array, dual: bool) -> float:
    """The sum of the rows' losses at these scores, or of their conjugates at these alphas."""
    loss, result = Loss(*shape), 0.0
    for i in range(len(points)):
        y, c = targets[i], weights[i]
        if c > 0:
            at = points[i]
            result += terms.conjugate(loss, y, c, at) if dual else terms.value(loss, y, c, at)
    return result


@entry((LOSS, *[_GIVEN] * 5, _VECTOR, _VECTOR))
def respond(
    shape: Plain,
    targets: Array,
    weights: Array,
    anchor: Array,
    scores: Array,
    stiffness: Array,
    alpha: Array,
    rates: Array,
) -> None:
    """Each row's best alpha, held to its anchor by a spring, and how fast its score moves it."""
    loss = Loss(*shape)
    if loss.entropy:
        for i in range(len(alpha)):
            y, c = targets[i], weights[i]
            alpha[i] = rates[i] = 0.0
            if c > 0:
                alpha[i] = terms.best(loss, y, c, anchor[i], scores[i], stiffness[i])
                rate = y * alpha[i] * (1 - y * alpha[i] / c)
                rates[i] = rate / (1 + rate * stiffness[i]) if rate > 0 else 0.0
        return
    # Loops without branches, each writing one array, are compiled to vector instructions.
    for i in range(len(alpha)):
        best = terms.best(loss, targets[i], weights[i], anchor[i], scores[i], stiffness[i])
        alpha[i] = best if weights[i] > 0 else 0.0
    for i in range(len(alpha)):
        low, high = terms.bounds(loss, targets[i], weights[i])
        rate = weights[i] / (loss.curvature + weights[i] * stiffness[i])
        rates[i] = rate if (low < alpha[i]) & (alpha[i] < high) else 0.0


@inlined
def _plan(rows: RowLayout, loss: Loss, problem: Subproblem, state: Any, scratch: Scratch) -> None:
    """Choose between sweeping and pivoting, and for how long before the next survey."""
    survey = len(problem.alpha) * sweeps.visit_flops(rows, loss)
    room = scratch.factor.shape[1]
    size = state.free if state.free < room else room
    pivot = size * (rows.dot_flops + rows.add_flops + 3 * size)
    factor = state.free * size * (0.5 * rows.dot_flops + 0.4 * size)
    fits = state.free < (2 * room if loss.curvature == 0 else room)
    in_time = state.work + 2 * factor < state.turn_ends
    # Sweeps go on until they have cost a fifth of what pivots would: few rows need a pivot.
    due = state.work > 0.2 * (factor + (state.active - size) * pivot)
    if state.factored < room and (state.factored > 0 or (fits and in_time and due)):
        pivots.resume(loss, problem, state, scratch)
        state.stage, state.stage_ends = FACTOR, state.work + factor + 4 * survey + 8 * pivot
    else:
        state.factored = 0
        # With an entropy, it is the survey that picks the few rows worth a step.
        ends = 1.125 * state.work if loss.entropy else 1.25 * state.work + survey
        state.stage, state.stage_ends = SWEEP, ends


@inlined
def _rescore(rows: RowLayout, problem: Subproblem, count: int) -> None:
    classes = len(problem.scores) // count
    width = len(problem.model) // classes
    for i in range(count):
        for k in range(classes):
            problem.scores[k * count + i] = dot(rows, i, problem.model[k * width : (k + 1) * width])


@entry((_SOLVER_STATES, _REAL, _REAL, _REAL, _WHOLE))
def open_state(states: Any, tau: float, theta: float, gap_tolerance: float, seed: int) -> None:
    state = states[0]
    state.tau, state.theta, state.gap_tolerance, state.random = tau, theta, gap_tolerance, seed
    state.least_gap = math.inf


@entry((LAYOUT, _GIVEN, LOSS, _PROBLEM, _SOLVER_STATES, SCRATCH, _REAL, _REAL))
def advance(
    layout: Plain,
    norms: Array,
    shape: Plain,
    arrays: Plain,
    states: Any,
    room: Plain,
    turn: float,
    flops: float,
) -> tuple[float, int, float]:
    """Do about `flops` of a turn that has `turn` flops left; with none left, only end it.

    A turn begins and ends with fresh scores, and ends in the stage SURVEY or DONE. Returns the
    flops spent (not counting the surveys at a turn's ends), the stage and the proven theta.
    """
    kind, dot_flops, add_flops, doubles, singles, values, columns, starts, leans = layout
    sparse = borrow(values), borrow(columns), borrow(starts), borrow(leans)
    rows = RowLayout(kind, dot_flops, add_flops, borrow(doubles), borrow(singles), *sparse)
    y, c, alpha, scores, model = arrays
    problem = Subproblem(borrow(y), borrow(c), borrow(alpha), borrow(scores), borrow(model))
    scratch = Scratch(borrow(room[0]), borrow(room[1]), borrow(room[2]))
    loss, norms, state = Loss(*shape), borrow(norms), states[0]
    began = state.work
    state.turn_ends = began + turn
    until = began + (flops if flops < turn else turn)
    if state.stage == SURVEY:
        state.factored = state.stalls = 0
        sweeps.survey(loss, problem, state, scratch, len(norms))
    while state.stage != DONE and (state.stage != SURVEY or state.work < state.turn_ends):
        if state.stage == SURVEY:
            _plan(rows, loss, problem, state, scratch)
        if state.work >= until and state.work > began:
            break
        if state.stage == SWEEP:
            sweeps.sweep(rows, norms, loss, problem, state, scratch, until)
        elif state.stage == FACTOR:
            pivots.factorise(rows, loss, problem, state, scratch, until)
        elif state.stage == PIVOT:
            pivots.pivot(rows, norms, loss, problem, state, scratch)
        if state.stage == SETTLE:
            pivots.newton_steps(rows, loss, problem, state, scratch, until)
        if state.stage == SURVEY or state.work >= state.turn_ends:
            _rescore(rows, problem, len(norms))
            sweeps.survey(loss, problem, state, scratch, len(norms))
            if state.stage == SURVEY and state.work < state.turn_ends:
                cost = len(problem.alpha) * sweeps.visit_flops(rows, loss)
                state.work = terms.clip(state.work + cost, 0.0, state.turn_ends)
    theta = (
        state.gap / (state.gap + (state.gain if state.gain > 0 else 0.0)) if state.gap > 0 else 0.0
    )
    return state.work - began, state.stage, theta

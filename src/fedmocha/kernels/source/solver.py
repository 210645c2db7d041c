"""What one device's solver calls. The types of arrays are checked, but not their shapes."""

import cython
from cython import address, bint, cfunc, declare, exceptval, nogil, p_double, pointer, void
from cython.cimports.libc.math import INFINITY

from fedmocha.kernels.source.access import Real, combine_four, dot, score_four
from fedmocha.kernels.source.arrays import Index, doubles, int32s, int64s, singles, written_doubles
from fedmocha.kernels.source.pivots import factorise, newton_steps, pivot, resume
from fedmocha.kernels.source.structs import (
    DONE,
    FACTOR,
    PIVOT,
    SETTLE,
    SURVEY,
    SWEEP,
    Loss,
    Problem,
    Rows,
    Scratch,
    State,
    loss_of,
    rows_of,
    scratch_of,
    states_of,
)
from fedmocha.kernels.source.sweeps import survey, sweep, visit_flops
from fedmocha.kernels.source.terms import best_alpha, bounds, clip, conjugate, loss_value


def score(matrix: object, models: object, scores: object) -> None:
    """Write each model's score of each row."""
    width: Index = matrix.shape[1]
    if matrix.itemsize == 4:
        _score(singles(matrix), width, len(matrix), models, scores)
    else:
        _score(doubles(matrix), width, len(matrix), models, scores)


@cfunc
def _score(
    matrix: pointer[Real], width: Index, count: Index, models: object, scores: object
) -> void:
    many, weights, found = len(models), doubles(models), written_doubles(scores)
    with nogil:
        for i in range(0, count, 4):
            for j in range(many):
                score_four(matrix, width, i, count, weights + j * width, found + j * count)


def combine(matrix: object, alpha: object, sums: object) -> None:
    """Add X'α to `sums`, for each row of `alpha`."""
    width: Index = matrix.shape[1]
    if matrix.itemsize == 4:
        _combine(singles(matrix), width, len(matrix), alpha, sums)
    else:
        _combine(doubles(matrix), width, len(matrix), alpha, sums)


@cfunc
def _combine(
    matrix: pointer[Real], width: Index, count: Index, alpha: object, sums: object
) -> void:
    many, shares, totals = len(alpha), doubles(alpha), written_doubles(sums)
    with nogil:
        for i in range(0, count, 4):
            for j in range(many):
                combine_four(matrix, width, i, count, shares + j * count, totals + j * width)


def moment(layout: object, which: object, weights: object, upper: object) -> None:
    """Add weight · x x' of these sparse rows to the upper triangle. Their columns must rise."""
    values, columns, starts = doubles(layout.values), int32s(layout.columns), int64s(layout.starts)
    count, rows, weight, sums = len(which), int64s(which), doubles(weights), written_doubles(upper)
    size: Index = len(upper)
    with nogil:
        for i in range(count):
            end = starts[rows[i] + 1]
            for at in range(starts[rows[i]], end):
                scale, line = weight[rows[i]] * values[at], sums + columns[at] * size
                for other in range(at, end):
                    line[columns[other]] += scale * values[other]


def total(loss: object, targets: object, weights: object, points: object, dual: bint) -> float:
    """The sum of the rows' losses at these scores, or of their conjugates at these alphas."""
    shape, count = loss_of(loss), len(points)
    y, c, at = doubles(targets), doubles(weights), doubles(points)
    with nogil:
        result = sum_terms(shape, y, c, at, count, dual)
    return result  # noqa: RET504 (A Python number needs the GIL.)


@cfunc
@nogil
@exceptval(check=False)
def sum_terms(
    loss: Loss, targets: p_double, weights: p_double, points: p_double, count: Index, dual: bint
) -> float:
    result = 0.0
    for i in range(count):
        y, c, at = targets[i], weights[i], points[i]
        if c > 0:
            result += conjugate(loss, y, c, at) if dual else loss_value(loss, y, c, at)
    return result


def respond(
    loss: object,
    targets: object,
    weights: object,
    anchor: object,
    scores: object,
    stiffness: object,
    alpha: object,
    rates: object,
) -> None:
    """Each row's best alpha, held to its anchor by a spring, and how fast its score moves it."""
    shape, count = loss_of(loss), len(alpha)
    y, c, held, at = doubles(targets), doubles(weights), doubles(anchor), doubles(scores)
    spring, best, speed = doubles(stiffness), written_doubles(alpha), written_doubles(rates)
    with nogil:
        if shape.entropy:
            for i in range(count):
                best[i] = speed[i] = 0.0
                if c[i] > 0:
                    best[i] = best_alpha(shape, y[i], c[i], held[i], at[i], spring[i])
                    rate = y[i] * best[i] * (1 - y[i] * best[i] / c[i])
                    speed[i] = rate / (1 + rate * spring[i]) if rate > 0 else 0.0
        else:
            # Loops without branches, each writing one array, are compiled to vector instructions.
            for i in range(count):
                found = best_alpha(shape, y[i], c[i], held[i], at[i], spring[i])
                best[i] = found if c[i] > 0 else 0.0
            for i in range(count):
                low, high = bounds(shape, y[i], c[i])
                rate = c[i] / (shape.curvature + c[i] * spring[i])
                speed[i] = rate if (low < best[i]) & (best[i] < high) else 0.0


def open_state(
    states: object, tau: float, theta: float, gap_tolerance: float, seed: cython.longlong
) -> None:
    state = states_of(states)
    state.tau, state.theta, state.gap_tolerance, state.random = tau, theta, gap_tolerance, seed
    state.least_gap = INFINITY


def advance(
    layout: object,
    norms: object,
    loss: object,
    posed: object,
    states: object,
    room: object,
    turn: float,
    flops: float,
) -> tuple:
    """Do about `flops` of a turn that has `turn` flops left; with none left, only end it.

    A turn begins and ends with fresh scores, and ends in the stage SURVEY or DONE. Returns the
    flops spent (not counting the surveys at a turn's ends), the stage and the proven theta.
    """
    problem = declare(Problem)
    problem.classes = len(posed.alpha) // len(norms) if len(norms) else 1
    problem.targets, problem.weights = doubles(posed.targets), doubles(posed.weights)
    problem.alpha, problem.scores = written_doubles(posed.alpha), written_doubles(posed.scores)
    problem.model = written_doubles(posed.model)
    rows = rows_of(layout, norms, len(posed.model) // problem.classes)
    shape, state, scratch = loss_of(loss), states_of(states), scratch_of(room)
    began = state.work
    with nogil:
        take_turn(address(rows), shape, address(problem), state, address(scratch), turn, flops)
    return state.work - began, state.stage, proven_theta(state)


@cfunc
@nogil
@exceptval(check=False)
def take_turn(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    turn: float,
    flops: float,
) -> void:
    began = state.work
    state.turn_ends = began + turn
    until = began + (flops if flops < turn else turn)
    survey_flops = problem.classes * rows.count * visit_flops(rows, loss)
    if state.stage == SURVEY:
        state.factored = state.stalls = 0
        survey(loss, problem, state, scratch, rows.count)
    while state.stage != DONE and (state.stage != SURVEY or state.work < state.turn_ends):
        if state.stage == SURVEY:
            _plan(rows, loss, problem, state, scratch, survey_flops)
        if state.work >= until and state.work > began:
            break
        if state.stage == SWEEP:
            sweep(rows, loss, problem, state, scratch, until)
        elif state.stage == FACTOR:
            factorise(rows, loss, problem, state, scratch, until)
        elif state.stage == PIVOT:
            pivot(rows, loss, problem, state, scratch)
        if state.stage == SETTLE:
            newton_steps(rows, loss, problem, state, scratch, until)
        if state.stage == SURVEY or state.work >= state.turn_ends:
            _rescore(rows, problem)
            survey(loss, problem, state, scratch, rows.count)
            if state.stage == SURVEY and state.work < state.turn_ends:
                state.work = clip(state.work + survey_flops, 0.0, state.turn_ends)


@cfunc
@nogil
@exceptval(check=False)
def proven_theta(state: pointer[State]) -> float:
    return state.gap / (state.gap + max(0.0, state.gain)) if state.gap > 0 else 0.0


@cfunc
@nogil
@exceptval(check=False)
def _plan(
    rows: pointer[Rows],
    loss: Loss,
    problem: pointer[Problem],
    state: pointer[State],
    scratch: pointer[Scratch],
    survey_flops: float,
) -> void:
    """Choose between sweeping and pivoting, and for how long before the next survey."""
    room = scratch.room
    size = state.free if state.free < room else room
    pivot_flops = size * (rows.dot_flops + rows.add_flops + 3 * size)
    factor_flops = state.free * size * (0.5 * rows.dot_flops + 0.4 * size)
    fits: bint = state.free < (2 * room if loss.curvature == 0 else room)
    in_time: bint = state.work + 2 * factor_flops < state.turn_ends
    # Sweeps go on until they have cost a fifth of what pivots would: few rows need a pivot.
    due: bint = state.work > 0.2 * (factor_flops + (state.active - size) * pivot_flops)
    if state.factored < room and (state.factored > 0 or (fits and in_time and due)):
        resume(loss, problem, state, scratch)
        state.stage = FACTOR
        state.stage_ends = state.work + factor_flops + 4 * survey_flops + 8 * pivot_flops
    else:
        state.factored = 0
        # With an entropy, it is the survey that picks the few rows worth a step.
        ends = 1.125 * state.work if loss.entropy else 1.25 * state.work + survey_flops
        state.stage, state.stage_ends = SWEEP, ends


@cfunc
@nogil
@exceptval(check=False)
def _rescore(rows: pointer[Rows], problem: pointer[Problem]) -> void:
    for i in range(rows.count):
        for k in range(problem.classes):
            problem.scores[k * rows.count + i] = dot(rows, i, problem.model + k * rows.width)

"""The kernels that Python calls. Nothing checks their arguments: arrays must be C-ordered."""

import math
from typing import Any

from numba import from_dtype, typeof, types

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.kernels import pivots, sweeps, terms
from fedmocha.device_agent.solver.kernels.access import add, dot
from fedmocha.device_agent.solver.kernels.jit import entry, inlined
from fedmocha.device_agent.solver.state import (
    BOOK,
    DONE,
    DOUBLES,
    FACTOR,
    PIVOT,
    SETTLE,
    SURVEY,
    SWEEP,
    RowLayout,
    Scratch,
    Subproblem,
)

_REAL, _WHOLE = types.float64, types.int64
_VECTOR, _MATRIX = _REAL[::1], _REAL[:, ::1]
_BOOKS = from_dtype(BOOK)[::1]  # Of one book: a bare record takes far longer to pass.
_LOSS = typeof(Loss(0.0, 1.0))
_LAYOUT = typeof(RowLayout(DOUBLES, 0.0, 0.0))
_PROBLEM = types.NamedUniTuple(_VECTOR, len(Subproblem._fields), Subproblem)
_SCRATCH = types.NamedTuple((_WHOLE[::1], _MATRIX, _VECTOR), Scratch)


@entry(_LAYOUT, _MATRIX, _MATRIX)
def score(rows: RowLayout, models: Array, scores: Array) -> None:
    for i in range(scores.shape[1]):
        for j in range(len(models)):
            scores[j, i] = dot(rows, i, models[j])


@entry(_LAYOUT, _MATRIX, _MATRIX)
def combine(rows: RowLayout, alpha: Array, sums: Array) -> None:
    for i in range(alpha.shape[1]):
        for j in range(len(alpha)):
            if alpha[j, i] != 0:
                add(rows, i, alpha[j, i], sums[j])


@entry(_LOSS, _VECTOR, _VECTOR, _VECTOR, types.boolean)
def total(loss: Loss, targets: Array, weights: Array, points: Array, dual: bool) -> float:
    """The sum of the rows' losses at these scores, or of their conjugates at these alphas."""
    result = 0.0
    for i in range(len(points)):
        y, c = targets[i], weights[i]
        if c > 0:
            at = points[i]
            result += terms.conjugate(loss, y, c, at) if dual else terms.value(loss, y, c, at)
    return result


@entry(_LOSS, *[_VECTOR] * 7)
def respond(
    loss: Loss,
    targets: Array,
    weights: Array,
    anchor: Array,
    scores: Array,
    stiffness: Array,
    alpha: Array,
    rates: Array,
) -> None:
    """Each row's best alpha, held to its anchor by a spring, and how fast its score moves it."""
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
def _plan(rows: RowLayout, loss: Loss, problem: Subproblem, book: Any, scratch: Scratch) -> None:
    """Choose between sweeping and pivoting, and for how long before the next survey."""
    survey = len(problem.alpha) * sweeps.visit_flops(rows, loss)
    room = scratch.factor.shape[1]
    size = book.free if book.free < room else room
    pivot = size * (rows.dot_flops + rows.add_flops + 3 * size)
    factor = book.free * size * (0.5 * rows.dot_flops + 0.4 * size)
    fits = book.free < (2 * room if loss.curvature == 0 else room)
    in_time = book.work + 2 * factor < book.turn_ends
    # Sweeps go on until they have cost a fifth of what pivots would: few rows need a pivot.
    due = book.work > 0.2 * (factor + (book.active - size) * pivot)
    if book.factored < room and (book.factored > 0 or (fits and in_time and due)):
        pivots.resume(loss, problem, book, scratch)
        book.stage, book.stage_ends = FACTOR, book.work + factor + 4 * survey + 8 * pivot
    else:
        book.factored = 0
        book.stage, book.stage_ends = SWEEP, 1.25 * book.work + survey


@entry(_BOOKS, _REAL, _REAL, _REAL, _WHOLE)
def open_book(books: Any, tau: float, theta: float, gap_tolerance: float, seed: int) -> None:
    book = books[0]
    book.tau, book.theta, book.gap_tolerance, book.random = tau, theta, gap_tolerance, seed
    book.least_gap = math.inf


@entry(_LAYOUT, _VECTOR, _LOSS, _PROBLEM, _BOOKS, _SCRATCH, _REAL, _REAL)
def advance(
    rows: RowLayout,
    norms: Array,
    loss: Loss,
    problem: Subproblem,
    books: Any,
    scratch: Scratch,
    turn: float,
    flops: float,
) -> tuple[float, int, float]:
    """Do about `flops` of a turn that has `turn` flops left; with none left, only end it.

    A turn begins and ends with fresh scores, and ends in the stage SURVEY or DONE. Returns the
    flops spent (not counting the surveys at a turn's ends), the stage and the proven theta.
    """
    book = books[0]
    began = book.work
    book.turn_ends = began + turn
    until = began + (flops if flops < turn else turn)
    if book.stage == SURVEY:
        book.factored = book.stalls = 0
        sweeps.survey(loss, problem, book, scratch.rows)
    while book.stage != DONE and (book.stage != SURVEY or book.work < book.turn_ends):
        if book.stage == SURVEY:
            _plan(rows, loss, problem, book, scratch)
        if book.work >= until and book.work > began:
            break
        if book.stage == SWEEP:
            sweeps.sweep(rows, norms, loss, problem, book, scratch.rows, until)
        elif book.stage == FACTOR:
            pivots.factorise(rows, loss, problem, book, scratch, until)
        elif book.stage == PIVOT:
            pivots.pivot(rows, norms, loss, problem, book, scratch)
        if book.stage == SETTLE:
            pivots.settle(rows, loss, problem, book, scratch, until)
        if book.stage == SURVEY or book.work >= book.turn_ends:
            for i in range(len(problem.scores)):
                problem.scores[i] = dot(rows, i, problem.model)
            sweeps.survey(loss, problem, book, scratch.rows)
            if book.stage == SURVEY and book.work < book.turn_ends:
                cost = len(problem.alpha) * sweeps.visit_flops(rows, loss)
                book.work = terms.clip(book.work + cost, 0.0, book.turn_ends)
    theta = book.gap / (book.gap + (book.gain if book.gain > 0 else 0.0)) if book.gap > 0 else 0.0
    return book.work - began, book.stage, theta

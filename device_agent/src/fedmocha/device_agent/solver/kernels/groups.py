"""The kernels over a group of devices. Device d has the rows from `starts[d]` to the next start.

Arrays are problems × rows, or problems × devices (× weights). Each call does the devices in `span`.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from fedmocha.core.arrays import Array, Indices
from fedmocha.device_agent.solver.kernels import entries
from fedmocha.device_agent.solver.kernels.access import combine_four, score_four
from fedmocha.device_agent.solver.kernels.entries import LAYOUT, LOSS, SCRATCH, Plain, given
from fedmocha.device_agent.solver.kernels.jit import borrow, entry
from fedmocha.device_agent.solver.state import SOLVER_STATE

_REAL, _WHOLE = types.float64, types.int64
_MATRIX, _CUBE, _PLACES = _REAL[:, ::1], _REAL[:, :, ::1], given(_WHOLE)
_SPAN = types.UniTuple(_WHOLE, 2)
Span = tuple[int, int]


@entry((_SPAN, _PLACES, given(_REAL, 2), given(_REAL, 3), _MATRIX))
def score(span: Span, starts: Indices, matrix: Array, models: Array, scores: Array) -> None:
    matrix, models, scores = borrow(matrix), borrow(models), borrow(scores)
    for d in range(span[0], span[1]):
        for j in range(len(models)):
            for i in range(starts[d], starts[d + 1], 4):
                score_four(matrix, i, starts[d + 1], models[j, d], scores[j])


@entry((_SPAN, _PLACES, given(_REAL, 2), given(_REAL, 2), _CUBE))
def combine(span: Span, starts: Indices, matrix: Array, alpha: Array, sums: Array) -> None:
    matrix, alpha, sums = borrow(matrix), borrow(alpha), borrow(sums)
    for d in range(span[0], span[1]):
        for j in range(len(alpha)):
            for i in range(starts[d], starts[d + 1], 4):
                combine_four(matrix, i, starts[d + 1], alpha[j], sums[j, d])


@entry((_SPAN, _PLACES, LOSS, _PLACES, *[given(_REAL, 2)] * 3, types.boolean, _MATRIX))
def totals(
    span: Span,
    starts: Indices,
    loss: Plain,
    problems: Indices,
    targets: Array,
    weights: Array,
    points: Array,
    dual: bool,
    sums: Array,
) -> None:
    for d in range(span[0], span[1]):
        a, b = starts[d], starts[d + 1]
        for j, p in enumerate(problems):
            sums[j, d] = entries.total(loss, targets[p, a:b], weights[p, a:b], points[j, a:b], dual)


@entry(
    (
        *(_SPAN, _PLACES, LAYOUT, given(_REAL), LOSS, _PLACES, given(_REAL, 2), given(_REAL, 2)),
        *(
            _MATRIX,
            _MATRIX,
            _CUBE,
            from_dtype(SOLVER_STATE)[:, ::1],
            SCRATCH,
            given(_REAL),
            _MATRIX,
        ),
    )
)
def advance(
    span: Span,
    starts: Indices,
    layout: Plain,
    norms: Array,
    loss: Plain,
    problems: Indices,
    targets: Array,
    weights: Array,
    alpha: Array,
    scores: Array,
    models: Array,
    states: Any,
    room: Plain,
    turns: Array,
    thetas: Array,
) -> None:
    """One turn for each problem of each device."""
    kind, dot_flops, add_flops, matrix, singles, values, columns, offsets, leans = layout
    for d in range(span[0], span[1]):
        a, b = starts[d], starts[d + 1]
        rows = kind, dot_flops, add_flops, matrix[a:b], singles, values, columns, offsets, leans
        for j, p in enumerate(problems):
            own = targets[p, a:b], weights[p, a:b], alpha[p, a:b], scores[j, a:b], models[j, d]
            state = states[j, d : d + 1]
            thetas[j, d] = entries.advance(
                rows, norms[a:b], loss, own, state, room, turns[d], np.inf
            )[2]

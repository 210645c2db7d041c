"""The two things that kernels do with rows: score them, and add them to a model."""

import numpy as np

from fedmocha.core.arrays import Array, Floats
from fedmocha.device_agent.solver.kernels.jit import inlined, vectorised
from fedmocha.device_agent.solver.state import GRAM, SINGLES, SPARSE, RowLayout


@vectorised
def inner(left: Floats, right: Array) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


@vectorised
def accumulate(scale: float, source: Floats, target: Array) -> None:
    for j in range(len(source)):
        target[j] += scale * source[j]


@vectorised
def score_four(matrix: Floats, first: int, end: int, model: Array, scores: Array) -> None:
    """Score up to four rows, from `first` and before `end`, reading the model only once."""
    a, b, c, d = first, min(first + 1, end - 1), min(first + 2, end - 1), min(first + 3, end - 1)
    at_a = at_b = at_c = at_d = 0.0
    for j in range(len(model)):
        at_a += matrix[a, j] * model[j]
        at_b += matrix[b, j] * model[j]
        at_c += matrix[c, j] * model[j]
        at_d += matrix[d, j] * model[j]
    scores[a], scores[b], scores[c], scores[d] = at_a, at_b, at_c, at_d


@vectorised
def combine_four(matrix: Floats, first: int, end: int, alpha: Array, total: Array) -> None:
    a, b, c, d = first, min(first + 1, end - 1), min(first + 2, end - 1), min(first + 3, end - 1)
    of_a, of_b, of_c, of_d = alpha[a], alpha[b] * (b > a), alpha[c] * (c > b), alpha[d] * (d > c)
    if of_a != 0 or of_b != 0 or of_c != 0 or of_d != 0:
        for j in range(len(total)):
            total[j] += (
                of_a * matrix[a, j]
                + of_b * matrix[b, j]
                + of_c * matrix[c, j]
                + of_d * matrix[d, j]
            )


@inlined
def dot(rows: RowLayout, i: int, model: Array) -> float:
    """The model's score of row i."""
    total: float
    if rows.kind == GRAM:
        total = model[i]
    elif rows.kind == SINGLES:
        total = inner(rows.singles[i], model)
    elif rows.kind == SPARSE:
        total = -model[-2] * rows.leans[i] - model[-1]
        for at in range(rows.starts[i], rows.starts[i + 1]):
            total += rows.values[np.uint64(at)] * model[np.uint32(rows.columns[np.uint64(at)])]
    else:
        total = inner(rows.doubles[i], model)
    return total


@inlined
def add(rows: RowLayout, i: int, scale: float, model: Array) -> None:
    """Add a multiple of row i to the model."""
    if rows.kind == SINGLES:
        accumulate(scale, rows.singles[i], model)
    elif rows.kind == SPARSE:
        for at in range(rows.starts[i], rows.starts[i + 1]):
            model[np.uint32(rows.columns[np.uint64(at)])] += scale * rows.values[np.uint64(at)]
        model[-2] += scale
        model[-1] += scale * (rows.leans[i] - rows.leans[-1])
    else:
        accumulate(scale, rows.doubles[i], model)

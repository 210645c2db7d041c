"""The two things that kernels do with rows: score them, and add them to a model."""

import cython
from cython import cfunc, exceptval, inline, nogil, p_double, pointer, void

from fedmocha.kernels.source.arrays import Index
from fedmocha.kernels.source.structs import GRAM, SINGLES, SPARSE, Rows

Real = cython.fused_type(cython.float, cython.double)


@cfunc
@nogil
@exceptval(check=False)
def inner(left: pointer[Real], right: p_double, length: Index) -> float:
    total = 0.0
    for j in range(length):
        total += left[j] * right[j]
    return total


@cfunc
@nogil
@exceptval(check=False)
def accumulate(scale: float, source: pointer[Real], target: p_double, length: Index) -> void:
    for j in range(length):
        target[j] += scale * source[j]


@cfunc
@nogil
@exceptval(check=False)
def _four(first: Index, end: Index) -> tuple[Index, Index, Index, Index]:
    """Where there are fewer, the last is repeated."""
    return first, min(first + 1, end - 1), min(first + 2, end - 1), min(first + 3, end - 1)


@cfunc
@nogil
@exceptval(check=False)
def score_four(
    matrix: pointer[Real], width: Index, first: Index, end: Index, model: p_double, scores: p_double
) -> void:
    """Score up to four rows, from `first` and before `end`, reading the model only once."""
    a, b, c, d = _four(first, end)
    at_a = at_b = at_c = at_d = 0.0
    for j in range(width):
        at_a += matrix[a * width + j] * model[j]
        at_b += matrix[b * width + j] * model[j]
        at_c += matrix[c * width + j] * model[j]
        at_d += matrix[d * width + j] * model[j]
    scores[a], scores[b], scores[c], scores[d] = at_a, at_b, at_c, at_d


@cfunc
@nogil
@exceptval(check=False)
def combine_four(
    matrix: pointer[Real], width: Index, first: Index, end: Index, alpha: p_double, total: p_double
) -> void:
    a, b, c, d = _four(first, end)
    of_a, of_b = alpha[a], alpha[b] if b > a else 0.0
    of_c, of_d = alpha[c] if c > b else 0.0, alpha[d] if d > c else 0.0
    if of_a != 0 or of_b != 0 or of_c != 0 or of_d != 0:
        for j in range(width):
            total[j] += (
                of_a * matrix[a * width + j]
                + of_b * matrix[b * width + j]
                + of_c * matrix[c * width + j]
                + of_d * matrix[d * width + j]
            )


@inline
@cfunc
@nogil
@exceptval(check=False)
def dot(rows: pointer[Rows], i: Index, model: p_double) -> float:
    """The model's score of row i."""
    if rows.kind == GRAM:
        return model[i]
    if rows.kind == SINGLES:
        return inner(rows.singles + i * rows.width, model, rows.width)
    if rows.kind == SPARSE:
        total = -model[rows.width - 2] * rows.leans[i] - model[rows.width - 1]
        for at in range(rows.starts[i], rows.starts[i + 1]):
            total += rows.values[at] * model[rows.columns[at]]
        return total
    return inner(rows.doubles + i * rows.width, model, rows.width)


@inline
@cfunc
@nogil
@exceptval(check=False)
def add(rows: pointer[Rows], i: Index, scale: float, model: p_double) -> void:
    """Add a multiple of row i to the model."""
    if rows.kind == SINGLES:
        accumulate(scale, rows.singles + i * rows.width, model, rows.width)
    elif rows.kind == SPARSE:
        for at in range(rows.starts[i], rows.starts[i + 1]):
            model[rows.columns[at]] += scale * rows.values[at]
        model[rows.width - 2] += scale
        model[rows.width - 1] += scale * (rows.leans[i] - rows.leans[rows.count])
    else:
        accumulate(scale, rows.doubles + i * rows.width, model, rows.width)

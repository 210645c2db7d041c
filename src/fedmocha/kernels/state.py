"""What Python and the kernels pass between them."""

from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.losses import Loss

DOUBLES, SINGLES, SPARSE, GRAM = range(4)

VISIT_FLOPS, ENTROPY_FLOPS = 16.0, 400.0
"""The scalar work of visiting a row, without and with logarithms."""
SOFTMAX_ROOM = 5
"""The numbers of `Scratch.probe` that a step under the softmax needs for each class."""


def pass_flops(loss: Loss, width: float, rows: Any) -> Any:
    """Of a coordinate step on each of so many rows, if a product with one takes `width`."""
    return rows * (2 * width + (ENTROPY_FLOPS if loss.entropy else VISIT_FLOPS))


class RowLayout(NamedTuple):
    """The rows as kernels see them. Arrays that this kind has no use for are empty.

    Kernels only score a row against a model and add a row to a model. So a model is held in
    whatever form makes those cheap: its weights; for SPARSE, its weights before centring, then
    how much of the offset they owe, then the model's product with the offset; for GRAM, its
    score of every row.
    """

    kind: int
    dot_flops: float
    add_flops: float
    doubles: Array = np.empty((0, 0))
    singles: Singles = np.empty((0, 0), np.float32)
    values: Array = np.empty(0)
    columns: Indices = np.empty(0, np.int32)
    starts: Indices = np.empty(0, np.int64)
    leans: Array = np.empty(0)
    """Each stored row's product with the offset, and last the offset's with itself."""


class Subproblem(NamedTuple):
    """One subproblem: the rows' targets and weights, and the solver's present answer. Under the
    softmax, each array has the classes end to end."""

    targets: Array
    weights: Array
    alpha: Array
    scores: Array
    """Of the model, as of the last survey."""
    model: Array
    """centre + tau · X'alpha, in the form that the layout asks for."""


class Scratch(NamedTuple):
    """Room for one problem's turn."""

    rows: Indices
    """The rows being worked on, and after n of them those in the factor."""
    factor: Array
    """A square for the Cholesky factor, and below it three rows for vectors of the same length."""
    probe: Array
    """A model that is zero between pivots. Losses with an entropy, which never pivot, keep the
    rows' gaps and the classes' chances in it."""


SURVEY, SWEEP, FACTOR, SETTLE, PIVOT, DONE = range(6)
"""The stage that a problem is to take up next."""

"""How models do on rows that they have not seen."""

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.metrics import choices
from fedmocha.data.table import Table, Text
from fedmocha.models.model import Model
from fedmocha.preprocessing.cleaning import with_targets
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.preprocessing.forecasts.errors import naive_mean_square, squared_errors
from fedmocha.preprocessing.guards import target_limits
from fedmocha.protocol.messages import Challenge, ErrorSums


def errors(model: Model, rows: Table, judge: Model | None = None) -> Array:
    """1 for each mistake, or each squared error. Empty if the model cannot score these rows.
    A target that is wild to the model, or to the `judge` if there is one, does not count."""
    judge = judge or model
    rows, transform = with_targets(rows, model.target_kind), model.transform
    try:
        scores = model.scores(rows)
    except InputError:
        return np.empty(0)
    if not model.schema.classes:
        return np.empty(0) if isinstance(rows.target, Text) else _squares(scores[0], rows, judge)
    wrong, known = (
        choices(scores) != choices(transform.targets(rows, None)),
        transform.labelled(rows),
    )
    return np.asarray(wrong if known is None else wrong | ~known, np.float64)


def _squares(predicted: Array, rows: Table, judge: Model) -> Array:
    if rows.origins is not None:
        return squared_errors(predicted, rows.origins)
    squares: Array = (predicted - rows.target) ** 2
    if (limits := target_limits(judge.transform.schema)) is None:
        return squares
    wild = limits.outside(rows.target[:, None])[:, 0]
    # Where most are out of range the target has moved, which is what the score is there to show.
    return squares if wild.mean() > 0.5 else squares[~wild]


def tally(each: Array) -> ErrorSums:
    return ErrorSums(len(each), float(each.sum()), float(each @ each))


def challenge(
    champion: Model, challenger: Model, rows: Table, cover: Cover = NO_COVER
) -> Challenge | None:
    """None where the two cannot be compared."""
    if champion.target_kind != challenger.target_kind:
        return None
    old, new = errors(champion, rows, challenger), errors(challenger, rows)
    if len(old) != len(new) or len(old) < FEWEST_ROWS:
        return None
    # The old model's errors on most of these rows have been sent already, in other groups.
    weights = cover.milder_weights(len(old))
    old, new = old * weights, new * weights
    return Challenge(float(old.sum()), tally(new - old))


def naive_error(model: Model, rows: Table) -> float:
    """Of the rows' commonest class, or of their mean."""
    rows = with_targets(rows, model.target_kind)
    if rows.origins is not None:
        return naive_mean_square(rows.origins)
    if not model.schema.classes:
        return float(rows.target.var())
    classes = choices(model.transform.targets(rows, None))
    return float(1 - np.bincount(classes).max() / len(classes))


def optimism(model: Model, error: float, naive: float) -> float:
    """By how much a model's mean `error` on rows that it was trained on may flatter it.

    As in Akaike's correction, that grows with the weights a row. With as many weights as rows it
    could have learned them by heart, so a quarter of its lead over the naive guess is in doubt too.
    """
    trained_on = max(model.basis.rows if model.basis else 0, 1)
    weights_a_row = min(model.degrees_of_freedom / trained_on, 1.0)
    lead = max(naive - error, 0.0)
    return min(weights_a_row * (error + lead / 4), lead)

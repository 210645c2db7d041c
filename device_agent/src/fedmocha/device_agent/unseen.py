"""How models do on rows that they have not seen."""

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.cleaning import with_targets
from fedmocha.core.errors import InputError
from fedmocha.core.guards import target_limits
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.messages import Contest, Tally
from fedmocha.core.metrics import choices
from fedmocha.core.model import Model
from fedmocha.core.table import Table, Text


def errors(model: Model, rows: Table) -> Array:
    """1 for each mistake, or each squared error. Empty if the model cannot score these rows."""
    rows, transform = with_targets(rows), model.transform
    if (limits := target_limits(transform.schema)) and not isinstance(rows.target, Text):
        rows = rows.take(np.flatnonzero(~limits.outside(rows.target[:, None])[:, 0]))
    try:
        scores = model.scores(rows)
    except InputError:
        return np.empty(0)
    if not model.schema.classes:
        return np.empty(0) if isinstance(rows.target, Text) else (scores[0] - rows.target) ** 2
    wrong, known = (
        choices(scores) != choices(transform.targets(rows, None)),
        transform.labelled(rows),
    )
    return np.asarray(wrong if known is None else wrong | ~known, np.float64)


def tally(each: Array) -> Tally:
    return Tally(len(each), float(each.sum()), float(each @ each))


def contest(incumbent: Model, challenger: Model, rows: Table) -> Contest | None:
    if bool(incumbent.schema.classes) != bool(challenger.schema.classes):
        return None
    old, new = errors(incumbent, rows), errors(challenger, rows)
    if len(old) != len(new) or len(old) < FEWEST_ROWS:
        return None
    return Contest(float(old.sum()), tally(new - old))

"""Whether new rows can be added to a dataset as it stands, and how they are cleaned for it."""

from dataclasses import replace

import numpy as np

from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.table import Table, Text, column_names
from fedmocha.device_agent.dataset import Dataset
from fedmocha.models.row_checks import RowChecks
from fedmocha.preprocessing.cleaning import holds_usual_codes
from fedmocha.preprocessing.guards import never_negative, target_limits
from fedmocha.preprocessing.kinds.text import free_text_columns
from fedmocha.preprocessing.kinds.time import time_columns
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.outline import Schema

_GLANCE = 64  # Rows that show most columns not to be empty.
# Targets that are larger than this, beside the dataset's, could make its losses look absurd.
_LARGEST_TARGETS = 3.0


def needs_summary(rows: Table, dataset: Dataset, transform: Transform) -> bool:
    """Whether the rows hold anything that the coordinator, or the device's cleaning, must judge."""
    table, schema = dataset.table, transform.schema
    if isinstance(rows.target, Text) and not schema.classes:
        return True
    if dataset.test is not None and (table.groups is not None or len(dataset.test) < FEWEST_ROWS):
        return True  # The test rows are to be chosen again.
    rows = cleaned_like(dataset, rows)
    return (
        transform.labelled(rows) is not None
        or _has_new_categories(rows, table, schema)
        or _fills_an_empty_column(rows, table)
        or _has_odd_cells(rows, schema)
        or (not schema.classes and _has_odd_targets(rows, table, schema))
    )


def cleaned_like(dataset: Dataset, rows: Table) -> Table:
    """Without the identifiers that the dataset lacks, and with its vocabulary of free text."""
    rows = replace(rows, reported=dataset.table.reported)
    if not (names := dataset.identifiers):
        return rows
    nothing = Text((), np.full(len(rows), -1))
    text = {name: nothing if name in names else column for name, column in rows.text.items()}
    if not rows.sparse:
        emptied = np.isin(column_names(rows.names, rows.numbers.shape[1]), names)
        rows = replace(rows, numbers=np.where(emptied, np.nan, rows.numbers))
    return replace(rows, text=text)


def _has_new_categories(rows: Table, table: Table, schema: Schema) -> bool:
    """A value is new unless the fleet knows it or the last summary was made from it."""
    for name in without(list(rows.text), [*time_columns(rows), *free_text_columns(rows)]):
        agreed = [
            value for each in schema.text if among([each.name], [name]) for value in each.values
        ]
        if without(rows.text[name].levels, [*agreed, *table.text[name].levels]):
            return True
    return False


def _fills_an_empty_column(rows: Table, table: Table) -> bool:
    """A column that is nearly empty has been emptied, and stays so until the next summary."""
    if table.sparse:
        return bool(np.isnan(table.numbers[:1].data).any())
    doubtful = np.isnan(table.numbers[:_GLANCE]).all(axis=0) & ~np.isnan(rows.numbers).all(axis=0)
    return bool(np.isnan(table.numbers[:, doubtful]).all(axis=0).any())


def _has_odd_cells(rows: Table, schema: Schema) -> bool:
    """Cells that may stand for empty ones, or be wild, or be in other units."""
    try:
        return holds_usual_codes(rows) or bool(RowChecks(schema).check(rows))
    except InputError:
        return True


def _has_odd_targets(rows: Table, table: Table, schema: Schema) -> bool:
    new, old, limits = rows.target, table.target, target_limits(schema)
    return bool(
        (limits is not None and limits.outside(new[:, None]).any())
        or (never_negative(schema) and new.min() < 0)
        or new @ new / len(new) > _LARGEST_TARGETS**2 * (old @ old) / len(old)
    )

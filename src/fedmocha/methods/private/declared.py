"""A private device's columns, which come from what its user has declared and not from its rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedmocha.core.arrays import Array, Indices, Singles
from fedmocha.core.columns import among, positions, without
from fedmocha.core.errors import InputError
from fedmocha.core.words import is_number, key, listing, quote, tidy
from fedmocha.data.row_hashes import RowHashes, cell_hashes, mixed, word_hashes
from fedmocha.data.table import Declaration, Table, Text, column_names
from fedmocha.methods.private.budget import MOST_FEATURES
from fedmocha.preprocessing.kinds.time import CYCLES
from fedmocha.preprocessing.summary import as_words, rest_of
from fedmocha.preprocessing.windows import clock_windows, feature_ranges
from fedmocha.protocol.outline import Category, Schema, Summary, TimeColumn

DRAFT = "`fedmocha inspect FILE --epsilon 1` writes a draft to check"
_EXACT_IN_SINGLES = 2**23


@dataclass(frozen=True, eq=False)
class Protected:
    """What the guarantee protects: rows, or windows. None depends on another."""

    rows: Table
    """Every number is within its range, and every word is spelled as it was declared."""
    origins: Array | Indices
    """Each one's position in the table or, for a window, its slot of the clock."""

    @cached_property
    def cells(self) -> Singles:
        """Rows × columns, target included. However a file orders its columns or spells its words,
        these are the same."""
        rows = self.rows
        columns = dict(zip(_numeric_names(rows), rows.numbers.T, strict=True)) | rows.text
        ordered = [*(columns[name] for name in sorted(columns, key=key)), rows.target]
        return np.stack([_as_numbers(each) for each in ordered], axis=1, dtype=np.float32)

    @cached_property
    def hashes(self) -> RowHashes:
        return cell_hashes(self.cells)

    @cached_property
    def slots(self) -> RowHashes:
        """Empty, but for windows."""
        return mixed(self.origins if self.rows.window else self.origins[:0])


class Declared:
    """All that a private device tells of its table, and the only way in which it reads that."""

    def __init__(self, table: Table, window: str = "", positive: str | None = None) -> None:
        """Takes only the header and the declarations from `table`."""
        if table.sparse:
            raise table.error(
                "`epsilon=` needs dense rows: a sparse file's width depends on its rows"
            )
        self.window, self._target = window, table.declared_target
        self.positive = None if positive is None else _as_label(positive)
        self._named = table.names is not None or bool(window)
        names = [*_numeric_names(table), *sorted(table.text, key=key)]
        said = {name: table.declared.get(name, Declaration()) for name in names}
        self._ranges = {name: each.range for name, each in said.items() if each.range}
        self._categories = {name: each.values for name, each in said.items() if each.values}
        self._clocks = [name for name, each in said.items() if each.kind == "time"]
        if rest := without(names, [*self._ranges, *self._clocks, *self._categories]):
            raise table.error(
                f"`epsilon=` may not learn from the rows what {listing(rest)} can hold: in "
                f'`columns=`, give each a `range` or its `values`, or `kind = "ignore"`; {DRAFT}'
            )
        if positive is None and not (self._target.values or self._target.range):
            raise table.error(
                "`epsilon=` may not learn from the rows what the target can hold: in `columns=`, "
                f"give its classes as `values`, or a quantity's `range`; {DRAFT}"
            )
        if window and (len(self._clocks) != 1 or self._categories):
            raise table.error(
                "private windows are cut by the clock, from numbers alone: in `columns=`, give one "
                'column `kind = "time"`, and ignore any categories'
            )
        self._features = feature_ranges(self._ranges) if window else self._ranges
        features = len(self._features) + sum(map(len, self._categories.values()))
        if not 0 < features <= MOST_FEATURES:
            raise table.error(f"`epsilon=` takes 1 to {MOST_FEATURES:,} features, not {features:,}")

    @property
    def columns(self) -> list[str]:
        """The keys of those that are learned from, in the order of `Protected.cells`."""
        return sorted(map(key, [*self._features, *self._categories]))

    def summary(self, asked: str | None = None) -> Summary:
        """Each range stands as a mean and a spread, and each class as one row. The coordinator may
        have `asked` for one class against the rest, and for no other label: that would single out
        the rows with one exact target."""
        positive = self.positive
        if positive is None and asked is not None:
            if not among([asked], self._target.values):
                raise InputError(
                    f"the job has `positive={quote(asked)}`, which is not among the `values` of "
                    "this device's target: list it in `columns=`, or give the device `positive=`"
                )
            positive = _as_label(asked)
        classes = self._target.values if positive is None else (rest_of(positive), positive)
        low, high = np.array(list(self._features.values())).reshape(-1, 2).T
        regression = None if classes else self._target.range
        clocks = self._clocks if self.window else []
        return Summary(
            rows=len(classes) or 1,
            names=tuple(self._features) if self._named else (),
            sparse=False,
            means=((low + high) / 2).astype(np.float32),
            spreads=((high - low) / 2).astype(np.float32),
            empty_cells=(),
            text=tuple(Category(*each) for each in self._categories.items()),
            classes=classes,
            class_counts=(1,) * len(classes),
            positive=positive,
            target_mean=(regression[0] + regression[1]) / 2 if regression else None,
            target_spread=(regression[1] - regression[0]) / 2 if regression else None,
            classes_declared=bool(classes),
            times=tuple(TimeColumn(name, (0,) * len(CYCLES), 0.0, 0.0) for name in clocks),
            window=self.window,
        )

    def protect(self, table: Table) -> Protected:
        table = table.whole(None) if table.whole else table
        classes = self._target.values
        if not classes and self.positive is not None:
            target: Text | Array = as_words(table.target)
        elif classes:
            target = _spelled(table.target, classes)
        else:
            target = np.clip(table.target, *self._target.range or ())
        labelled = np.flatnonzero(
            target.codes >= 0 if isinstance(target, Text) else ~np.isnan(target)
        )
        names = _numeric_names(table)
        limits = [self._ranges.get(name, (-np.inf, np.inf)) for name in names]
        low, high = np.array(limits).reshape(-1, 2).T
        rows = replace(table, numbers=np.clip(table.numbers, low, high), target=target)
        rows = rows.take(labelled)
        if self.window:
            channels, by_class = list(self._ranges), isinstance(target, Text)
            return Protected(
                *clock_windows(rows, self.window, channels, self._clocks[0], classes=by_class)
            )
        numbers = rows.numbers[:, positions(tuple(self._ranges), names)]
        text = {name: _spelled(rows.column(name), each) for name, each in self._categories.items()}
        named = tuple(self._ranges) if self._named else None
        return Protected(Table(numbers, named, rows.target, text, table.source), labelled)


def schema_for(own: Summary, fleets: Schema) -> Schema:
    """Of the fleet's schema, only where each input and class goes, and how inputs are scaled. It
    cannot change how a cell is read, nor which rows are used."""
    numbers, words = own.names, [each.name for each in own.text]
    fleet_words = [each.name for each in fleets.text]
    if len(own.means) and not own.names:
        same_columns = not (fleets.names or fleet_words) and len(fleets.means) == len(own.means)
    else:
        same_columns = len(fleets.names) == len(fleets.means) and not (
            among(numbers, fleet_words) or among(words, fleets.names)
        )
    if not same_columns or fleets.window != own.window:
        raise InputError("the fleet's columns are not of the kinds that this device has declared")
    if (
        bool(own.classes) != bool(fleets.classes)
        or without(own.classes, fleets.classes)
        or key(own.positive or "") != key(fleets.positive or "")
    ):
        raise InputError(
            f"this device's target is declared as {listing(own.classes) or 'a quantity'}, and the "
            f"fleet's is {listing(fleets.classes) or 'a quantity'}: declare the same in `columns=`"
        )
    return Schema(
        names=fleets.names,
        means=fleets.means,
        spreads=fleets.spreads,
        text=fleets.text,
        classes=fleets.classes,
        class_shares=fleets.class_shares,
        positive=fleets.positive,
        target_mean=fleets.target_mean,
        target_spread=fleets.target_spread,
        times=own.times,
        window=own.window,
        optional=fleets.optional,
    )


def _numeric_names(table: Table) -> tuple[str, ...]:
    return column_names(table.names, table.numbers.shape[1])


def _as_label(text: str) -> str:
    return key(text) if is_number(text) else tidy(text)


def _spelled(column: Text | Array, values: tuple[str, ...]) -> Text:
    """A cell that holds none of the `values` is empty."""
    words = as_words(column)
    return Text(values, np.append(positions(words.levels, values), -1)[words.codes])


def _as_numbers(column: Text | Array) -> Array:
    return word_hashes(column) % _EXACT_IN_SINGLES if isinstance(column, Text) else column

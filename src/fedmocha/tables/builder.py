"""From batches of cells to a Table, in one pass that holds only one batch as text."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_MAGNITUDE
from fedmocha.core.summary import as_labels, could_be_classes
from fedmocha.core.table import Table, Text
from fedmocha.core.words import key, quote
from fedmocha.tables.arrays import check_table, too_large
from fedmocha.tables.layout import Request, lay_out
from fedmocha.tables.numbers import Number, find_mark, parse_number
from fedmocha.tables.values import as_names, is_empty, merge_spellings


class Words(list[str]):
    """Cells that their file stores as text, however much they look like numbers."""


Cells = Sequence[str] | Array
"""One column of a batch: text, or numbers from a format that has types."""

_MEASUREMENT = re.compile(r"[+-]?[0-9]+([.,][0-9]+ ?| )[^\d ]{1,8}")


@dataclass
class _Column:
    """What a column holds besides numbers, for which it has NaN in the builder's matrix."""

    name: str
    position: int
    kind: str = ""
    """`numbers`, `words` or `names`, where that is known beforehand."""
    words: dict[str, int] = field(default_factory=dict)
    word_rows: "array[int]" = field(default_factory=lambda: array("i"))
    word_codes: "array[int]" = field(default_factory=lambda: array("i"))

    def note_words(self, cells: Sequence[str], words: set[str], first_row: int) -> None:
        for row, cell in enumerate(cells, first_row):
            if cell in words and type(cell) is not Number:
                self.word_rows.append(row)
                self.word_codes.append(self.words.setdefault(cell, len(self.words)))

    def as_written(self, cells: Sequence[str]) -> bool:
        return isinstance(cells, Words) and self.kind != "numbers"

    def is_text(self, values: Array) -> bool:
        """Words among numbers are mistakes, unless the column reads as a few kinds (2, 4, more)."""
        if self.kind or not self.words:
            return self.kind == "words"
        numbers, words = values[~np.isnan(values)], len(self.word_rows)
        if len(numbers) == 0:
            varied = 2 * len(self.words) > words
            return not (varied and all(map(_MEASUREMENT.fullmatch, self.words)))
        if self.only_none():
            return False
        if len(self.words) > len(np.unique(numbers)) and words > len(numbers):
            return True
        recurring = np.bincount(self.word_codes).min() > 1 and words >= 0.1 * len(values)
        return could_be_classes(numbers) and (words > len(numbers) or bool(recurring))

    def only_none(self) -> bool:
        """`None` is a fair word in a text column, and a mark for an empty cell among numbers."""
        return all(key(word) == "none" for word in self.words)

    def text(self, values: Array) -> Text:
        known = ~np.isnan(values)
        numbers = as_labels(values[known])
        codes = np.full(len(values), -1, np.int32)
        codes[known] = numbers.codes + len(self.words)
        codes[self.word_rows] = self.word_codes
        return merge_spellings(Text((*self.words, *numbers.levels), codes))


class Builder:
    def __init__(
        self, header: Sequence[str], request: Request, source: str, *, plain_points: bool = True
    ) -> None:
        """`plain_points` says that 1.234 is a little over one unless the file shows otherwise."""
        layout = lay_out(header, request, source)
        kinds = {key(name): "words" for name in request.words}
        unlisted = "numbers" if request.schema else ""
        self._features = [
            _Column(header[i], i, kinds.get(key(header[i]), unlisted)) for i in layout.features
        ]
        self._target = (
            None if layout.target is None else _Column(header[layout.target], layout.target)
        )
        self._device = (
            None
            if layout.device is None
            else _Column(header[layout.device], layout.device, "names")
        )
        self._columns = self._features + ([self._target] if self._target else [])
        self._names = request.numbers if request.schema else None
        self._source = source
        self._plain_points = plain_points
        self._mark: str | None = None
        # These grow in place, so that a large file is never in memory twice over.
        self._values = bytearray()
        self._row_numbers = array("q")
        self._owners: list[str] = []

    @property
    def kinds(self) -> dict[int, str]:
        """What is expected of each column that `add` looks at, by its position."""
        return {each.position: each.kind for each in (*self._columns, self._device) if each}

    def add(self, row_numbers: Sequence[int], columns: Any) -> None:
        """`columns[position]` is a column's `Cells` for these rows."""
        first_row = len(self._row_numbers)
        self._row_numbers.extend(row_numbers)
        if self._mark is None:
            self._find_mark(columns, first_row)
        block = np.empty((len(self._columns), len(row_numbers)))
        for values, column in zip(block, self._columns, strict=True):
            values[:] = self._parse(column, columns[column.position], first_row)
        if (large := np.abs(block) > MAX_MAGNITUDE).any():
            row, i = np.argwhere(large.T)[0]
            raise self._error(first_row + row, self._columns[i], too_large(block[i, row]))
        self._values += block.T.tobytes()
        if self._device:
            spellings: dict[str, str] = {}
            cells = columns[self._device.position]
            self._owners += (spellings.setdefault(cell, cell) for cell in cells)

    def finish(self) -> tuple[Table, Text | None]:
        """The table and, if there is a device column, whose each row is."""
        if not self._row_numbers:
            raise InputError(f"{self._source} has a header and no rows")
        matrix = np.frombuffer(self._values).reshape(len(self._row_numbers), len(self._columns))
        read = [self._finish(each, matrix[:, i]) for i, each in enumerate(self._columns)]
        target = None
        if self._target:
            target = read.pop() or matrix[:, -1].copy()
            self._require_filled(self._target, target, "a label")
        text = {each.name: found for each, found in zip(self._features, read, strict=True) if found}
        numeric = [i for i, found in enumerate(read) if found is None]
        names = self._names or tuple(self._features[i].name for i in numeric)
        table = Table(matrix.take(numeric, axis=1), names, target, text, self._source)
        check_table(table)
        if not self._device:
            return table, None
        owners = as_names(self._owners)
        self._require_filled(self._device, owners, "a device")
        return table, owners

    def _find_mark(self, columns: Any, first_row: int) -> None:
        written = [
            each
            for each in self._columns
            if each.kind != "words"
            and not isinstance(cells := columns[each.position], np.ndarray)
            and not each.as_written(cells)
        ]
        rows = zip(*(columns[each.position] for each in written), strict=True)
        self._mark, doubtful = find_mark(cell for row in rows for cell in row)
        if doubtful is None:
            return
        if "," in doubtful or not self._plain_points:
            column = next(each for each in written if doubtful in columns[each.position])
            readings = " or ".join(f"{parse_number(doubtful, mark):g}" for mark in ".,")
            raise self._error(
                first_row + columns[column.position].index(doubtful),
                column,
                f"{quote(doubtful)} could be {readings}: save the file without thousands "
                "separators, or with more or fewer than three decimals",
            )
        self._mark = "."

    def _parse(self, column: _Column, cells: Cells, first_row: int) -> Array:
        if isinstance(cells, np.ndarray):
            return cells
        if column.as_written(cells):
            if words := {cell for cell in set(cells) if not is_empty(cell)}:
                column.kind = "words"
                column.note_words(cells, words, first_row)
            return np.full(len(cells), np.nan)
        mark = self._mark or "."
        joined = "".join(cells)
        # Python reads 1_2 as twelve.
        if "_" not in joined and (mark == "." or "." not in joined):
            plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
            with suppress(ValueError):
                return np.array(plain, np.float64)
        written = {cell for cell in cells if type(cell) is not Number}
        meanings = {
            cell: np.nan if is_empty(cell) else parse_number(cell, mark) for cell in written
        }
        values = [float(cell) if type(cell) is Number else meanings[cell] for cell in cells]
        if words := {cell for cell, value in meanings.items() if value is None}:
            column.note_words(cells, words, first_row)
        return np.array(values, np.float64)

    def _finish(self, column: _Column, values: Array) -> Text | None:
        if column.is_text(values):
            return column.text(values)
        if column.only_none():
            return None
        code, word = next(each for each in enumerate(column.words) if key(each[1]) != "none")
        fault = f"{quote(word)} is not a number"
        if parse_number(word, "." if self._mark == "," else ",") is not None:
            fault += f" in a file whose decimal mark is {quote(self._mark or '.')}"
        raise self._error(
            column.word_rows[column.word_codes.index(code)],
            column,
            f"{fault}: correct or empty the cell, or --ignore the column",
        )

    def _require_filled(self, column: _Column, values: Text | Array, what: str) -> None:
        empty = values.codes < 0 if isinstance(values, Text) else np.isnan(values)
        if empty.any():
            raise self._error(int(empty.argmax()), column, f"every row needs {what}")

    def _error(self, row: int, column: _Column, fault: str) -> InputError:
        place = f"row {self._row_numbers[row]}, column {quote(column.name)}"
        return InputError(f"{self._source}: {place}: {fault}")

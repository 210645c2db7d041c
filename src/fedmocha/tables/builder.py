"""From batches of cells to a Table, in one pass that holds only one batch as text."""

import logging
import re
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from typing import Any, cast

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import among
from fedmocha.core.errors import InputError
from fedmocha.core.words import GAPS, is_number, key, quote
from fedmocha.data.stamps import distinct, packed
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.counters import named_clocks
from fedmocha.preprocessing.kinds.moments import is_time_of_day
from fedmocha.preprocessing.kinds.vector import element_of, stacked, with_vectors
from fedmocha.preprocessing.summary import as_labels, as_words, could_be_classes
from fedmocha.tables.clocks import joined_name, named_pairs
from fedmocha.tables.layout import NoRowsError, Request, lay_out
from fedmocha.tables.meanings import (
    TYPED_GAPS,
    are_codes,
    are_truths,
    as_codes,
    number_in,
    number_or_empty,
    numbers_of,
)
from fedmocha.tables.numbers import Number, are_choices, find_mark, parse_number
from fedmocha.tables.shaping import empty_cells, shape
from fedmocha.tables.values import (
    UNCOMPUTED,
    as_name,
    as_names,
    clock_pattern,
    is_empty,
    merge_spellings,
)

log = logging.getLogger(__name__)


class Words(list[str]):
    """Cells that their file stores as text, however much they look like numbers."""


class Lists(list[Any]):
    """Cells that their file stores as lists of numbers."""

    fixed = False
    """Whether their type says how long they are."""


Cells = Sequence[str] | Array | Lists
"""One column of a batch: text, or numbers from a format that has types."""

PIECE_ROWS = 2**17
_KINDS = {"number": "numbers", "category": "words", "text": "words", "group": "names"}
_GLANCE = 20
_PADDED = re.compile(r"^ *(0[0-9]+) *$", re.MULTILINE)
_MEASUREMENT = re.compile(r"[+-]?[0-9]+([.,][0-9]+ ?| )[^\d ]{1,8}")


@dataclass
class _Column:
    """What a column holds besides numbers, for which it has NaN in the builder's matrix."""

    name: str
    position: int
    kind: str = ""
    """`numbers`, `words` or `names`, where that is known beforehand."""
    verbatim: bool = False
    """Whether no cell is to be read as a number."""
    values: frozenset[str] = frozenset()
    """Keys of cells that are words, whatever they look like."""
    missing: frozenset[str] = frozenset()
    """Keys of words that stand for an empty cell. `shape` finds numbers by their values."""
    said: Declaration = field(default_factory=Declaration)
    beside_date: bool = False
    """Whether its name says that it may be the time of day to another column's date."""
    width: int | None = None
    """Digits in its zero-padded numbers: 0 until one comes, and None if it cannot be codes."""
    words: dict[str, int] = field(default_factory=dict)
    word_rows: "array[int]" = field(default_factory=lambda: array("i"))
    word_codes: "array[int]" = field(default_factory=lambda: array("i"))
    vectors: list[Any] = field(default_factory=list)
    pattern: bytes = b""
    """Of a clock, for as long as every cell has had it."""
    stamps: bytearray = field(default_factory=bytearray)
    """Those cells, end to end."""

    def takes_stamps(self, cells: Cells, first_row: int) -> bool:
        """Once some cells are not stamps, those before are words as any others are."""
        is_text = not isinstance(cells, np.ndarray | Lists)
        is_plain = self.kind in ("", "words") and not (self.values or self.missing)
        if not first_row and is_text and is_plain and not (self.said.lenient or self.beside_date):
            self.pattern = clock_pattern(cast(Sequence[str], cells))
        if not self.pattern:
            return False
        if is_text and (stamps := packed(cast(Sequence[str], cells), self.pattern)) is not None:
            self.stamps += stamps.data
            return True
        earlier = self.clock()
        self.note_words(earlier.levels, earlier.codes, 0)
        self.pattern, self.stamps = b"", bytearray()
        return False

    def clock(self) -> Text:
        return Text(*distinct(np.frombuffer(self.stamps, f"S{len(self.pattern)}")))

    def note_words(self, words: Sequence[str], codes: Indices, first_row: int) -> None:
        """`codes` are positions in `words`, and -1 for other cells."""
        (rows,) = np.nonzero(codes >= 0)
        own = np.array([self.words.setdefault(word, len(self.words)) for word in words], np.intc)
        self.word_rows.frombytes((rows + first_row).astype(np.intc).tobytes())
        self.word_codes.frombytes(own[codes[rows]].tobytes())

    def first_row(self, word: str) -> int:
        return self.word_rows[self.word_codes.index(self.words[word])]

    def as_written(self, cells: Sequence[str]) -> bool:
        return self.verbatim or (isinstance(cells, Words) and self.kind != "numbers")

    def meaning(self, cell: str, mark: str | None) -> float | None:
        """NaN for an empty cell, and None for a word. Without a `mark`, nothing is a number."""
        if self.values and key(cell) in self.values:
            return None
        if self.said.lenient and self.kind == "numbers":
            return number_or_empty(cell, self.said, mark or ".")
        if (
            is_empty(cell)
            or cell.strip().casefold() in TYPED_GAPS
            or (self.missing and key(cell) in self.missing)
        ):
            return np.nan
        if not mark:
            return None
        return number_in(cell, mark) if self.kind == "numbers" else parse_number(cell, mark)

    def note_spelling(self, cells: Sequence[str], joined: str) -> None:
        """Look for what reading the cells as numbers would lose."""
        if self.beside_date:
            filled = list(islice(filter(self.is_filled, cells), _GLANCE))
            self.beside_date = not filled
            if any(map(is_time_of_day, filled)):
                self.kind, self.verbatim = "words", True
        if self.width == 0 and "." not in joined:
            found = _PADDED.search("\n".join(cells))
            self.width = len(found[1]) if found else 0

    def is_coded(self, values: Array) -> bool:
        if not (self.width and self.only_gaps()) or (named_clocks((self.name,)) and self.width > 2):
            return False
        return are_codes(values[~np.isnan(values)], self.width)

    def has_choices(self, cells: Sequence[str]) -> bool:
        return not self.kind and are_choices(cell for cell in cells if self.is_filled(cell))

    def is_filled(self, cell: str) -> bool:
        return self.meaning(cell, None) is None and key(cell) not in GAPS

    def is_text(self, values: Array) -> bool:
        """Words among numbers are mistakes, unless the column reads as a few kinds (2, 4, more)."""
        if self.kind or not self.words:
            return self.kind in ("words", "names")
        numbers, words = values[~np.isnan(values)], len(self.word_rows)
        if len(numbers) == 0:
            varied = 2 * len(self.words) > words
            return not (varied and all(map(_MEASUREMENT.fullmatch, self.words)))
        if self.only_gaps():
            return False
        if are_truths(self.words) and np.isin(numbers, (0, 1)).all():
            return True
        if could_be_classes(numbers) and are_choices([*self.words, *as_labels(numbers).levels]):
            return True
        if len(self.words) > len(np.unique(numbers)) and words > len(numbers):
            return True
        recurring = np.bincount(self.word_codes).min() > 1 and words >= 0.1 * len(values)
        return could_be_classes(numbers) and (words > len(numbers) or bool(recurring))

    def only_gaps(self) -> bool:
        return all(key(word) in GAPS for word in self.words)

    def text(self, values: Array) -> Text:
        known = ~np.isnan(values)
        numbers = as_labels(values[known])
        codes = np.full(len(values), -1, np.int32)
        codes[known] = numbers.codes + len(self.words)
        codes[self.word_rows] = self.word_codes
        column = Text((*self.words, *numbers.levels), codes)
        if self.kind == "names":
            return merge_spellings(column, as_name, str)
        if self.said.lenient:
            return merge_spellings(column, same=str)
        return merge_spellings(column)


def _column(
    name: str, position: int, said: Declaration | None, trained: Mapping[str, Sequence[str] | None]
) -> _Column:
    """`trained` has the values of a model's columns by key, and None for one of numbers."""
    said = said or Declaration()
    values = trained.get(key(name))
    kind = _KINDS.get(said.kind or "", "")
    if key(name) in trained:
        kind = "numbers" if values is None else "words"
    if said.kind == "time" and (said.format or said.lenient):
        kind = "words" if said.format else "numbers"
    known = frozenset(map(key, (*said.values, *(values or ())))) - set(map(key, said.missing))
    missing = frozenset(key(cell) for cell in said.missing if not is_number(cell))
    verbatim = kind == "names" or (kind == "words" and said.kind in ("category", "text", "time"))
    listed = known if kind == "words" else frozenset()
    return _Column(name, position, kind, verbatim, listed, missing, said)


def batch_rows(width: int) -> int:
    """Rows to a batch: enough to amortise the work on each column, without filling memory."""
    return max(2**15 // width, min(64, 2**21 // width), 1)


class Builder:
    def __init__(
        self, header: Sequence[str], request: Request, source: str, *, separator: str = ""
    ) -> None:
        header = list(map(request.renamed, header))
        layout = lay_out(header, request, source)
        trained: dict[str, Sequence[str] | None] = {}
        if schema := request.schema:
            trained = {key(header[i]): None for i in layout.features if i not in layout.groups}
            trained |= {key(each.name): each.values for each in schema.text}
            trained |= {key(each.name): () for each in schema.free_text}
            vectors = {element[0] for element in map(element_of, request.numbers) if element}
            times = [each.name for each in schema.times]
            pairs = [p for p in named_pairs(tuple(header)) if among([joined_name(*p)], times)]
            for name in (*vectors, *times, *chain.from_iterable(pairs)):
                trained.pop(key(name), None)
        self._features = [
            _column(header[i], i, request.declared(header[i]), trained) for i in layout.features
        ]
        hours = request.times_of_day(header)
        for each in self._features:
            each.beside_date = each.name in hours
            each.width = None if each.kind or each.said.kind or request.schema else 0
        self._target = self._device = None
        if (i := layout.target) is not None:
            self._target = _column(header[i], i, request.declared_target(), {})
        if (i := layout.device) is not None:
            self._device = _Column(header[i], i, "names")
        self._columns = self._features + ([self._target] if self._target else [])
        self._by_position = {each.position: each for each in self._columns}
        self._request = request
        self._source = source
        self._separator = separator
        self._mark: str | None = None
        # These grow in place, so that a large file is never in memory twice over.
        self._values = bytearray()
        self._row_numbers = array("q")
        self._owners: list[str] = []

    @property
    def kinds(self) -> dict[int, str]:
        """What is expected of each column that `add` looks at, by its position."""
        return {each.position: each.kind for each in (*self._columns, self._device) if each}

    def is_filled(self, position: int, cell: str) -> bool:
        return (self._by_position.get(position) or _Column("", position)).is_filled(cell)

    def is_value(self, position: int, cell: str) -> bool:
        """Whether a declaration or the model lists the cell among its column's values."""
        return position in self._by_position and key(cell) in self._by_position[position].values

    def may_be_codes(self) -> set[int]:
        """The positions of the columns in which a leading zero would matter, and has not come."""
        return {each.position for each in self._features if each.width == 0}

    def plain_numbers(self) -> list[int]:
        """The positions of the columns that have held nothing but numbers with a decimal point."""
        if self._mark == "," or not self._values:
            return []
        values = np.frombuffer(self._values).reshape(-1, len(self._columns))
        return [
            each.position
            for each, empty in zip(self._columns, np.isnan(values).T, strict=True)
            if not (empty.all() or each.words or each.verbatim or each.values)
        ]

    def add(self, row_numbers: Sequence[int] | Indices, columns: Any) -> None:
        """`columns[position]` is a column's `Cells` for these rows."""
        full = min(PIECE_ROWS, self._request.piece_cells / len(self._columns))
        if self._request.sink and len(self._row_numbers) >= full and not self._device:
            self._request.sink(self.finish()[0])
            self._values, self._row_numbers = bytearray(), array("q")
            for column in self._columns:
                column.words, column.vectors = {}, []
                column.pattern, column.stamps = b"", bytearray()
                column.word_rows, column.word_codes = array("i"), array("i")
        first_row = len(self._row_numbers)
        self._row_numbers.frombytes(np.asarray(row_numbers, np.int64).tobytes())
        if self._mark is None:
            self._find_mark(columns, first_row)
        block = np.empty((len(self._columns), len(row_numbers)))
        for values, column in zip(block, self._columns, strict=True):
            values[:] = self._parse(column, columns[column.position], first_row)
        self._values += block.T.tobytes()
        if self._device:
            spellings: dict[str, str] = {}
            cells = columns[self._device.position]
            self._owners += (spellings.setdefault(cell, cell) for cell in cells)

    def finish(self) -> tuple[Table, Text | None]:
        """The table and, if there is a device column, whose each row is."""
        if not self._row_numbers:
            raise NoRowsError(f"{self._source} has a header and no rows")
        matrix = np.frombuffer(self._values).reshape(len(self._row_numbers), len(self._columns))
        read = [self._finish(each, matrix[:, i]) for i, each in enumerate(self._columns)]
        target = (read.pop() or matrix[:, -1].copy()) if self._target else None
        text = {each.name: found for each, found in zip(self._features, read, strict=True) if found}
        vectors = {c.name: stacked(c.name, c.vectors) for c in self._features if c.vectors}
        numeric = [i for i, c in enumerate(self._features) if not (read[i] or c.vectors)]
        names, schema = tuple(self._features[i].name for i in numeric), self._request.schema
        if schema and not schema.names:
            names = self._request.numbers or names
        table = Table(matrix.take(numeric, axis=1), names, target, text, self._source)
        table = shape(with_vectors(table, vectors), self._request, self._row_numbers)
        if not self._device:
            return table, None
        owners = as_names(self._owners)
        if (empty := empty_cells(owners)).any():
            raise self._error(int(empty.argmax()), self._device, "every row needs a device")
        return table, owners

    def _find_mark(self, columns: Any, first_row: int) -> None:
        written = [
            each
            for each in self._columns
            if each.kind != "words"
            and not isinstance(cells := columns[each.position], np.ndarray | Lists)
            and not each.as_written(cells)
        ]
        if self._separator in ("", ","):
            written = [each for each in written if not each.has_choices(columns[each.position])]
        rows = zip(*(columns[each.position] for each in written), strict=True)
        self._mark, doubtful = find_mark(cell for row in rows for cell in row)
        if doubtful is None:
            return
        # Between semicolons, 1.234 is as likely to be over a thousand.
        if self._request.lenient:
            self._mark = "," if "," in doubtful and self._separator != "," else "."
            log.warning("%s: the decimal mark is taken to be %s", self._source, quote(self._mark))
            return
        if "," in doubtful or self._separator == ";":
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
        if column.takes_stamps(cells, first_row):
            return np.full(len(cells), np.nan)
        if isinstance(cells, np.ndarray):
            return cells
        if isinstance(cells, Lists):
            if column.said.lenient and not cells.fixed:
                raise InputError(
                    f"{self._source}: the lists in {quote(column.name)} could be of any length: "
                    "with `epsilon=`, store them as a fixed-size list or as a column an element"
                )
            column.vectors += cells
            return np.full(len(cells), np.nan)
        joined = "".join(cells)
        column.note_spelling(cells, joined)
        mark = None if column.as_written(cells) else self._mark or "."
        # Python reads 1_2 as twelve.
        if mark and not column.values and "_" not in joined and (mark == "." or "." not in joined):
            plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
            with suppress(ValueError):
                return np.array(plain, np.float64)
        if mark and Number in set(map(type, cells)):
            typed = np.array([float(cell) if type(cell) is Number else np.nan for cell in cells])
            written = ["" if type(cell) is Number else cell for cell in cells]
            return np.where(np.isnan(typed), self._read(column, written, mark, first_row), typed)
        return self._read(column, cells, mark, first_row)

    def _read(
        self, column: _Column, cells: Sequence[str], mark: str | None, first_row: int
    ) -> Array:
        """The cells as numbers, with the words noted. Each distinct cell is parsed once."""
        place = {cell: i for i, cell in enumerate(dict.fromkeys(cells))}
        codes = np.fromiter(map(place.__getitem__, cells), np.intp, len(cells))
        meanings = [column.meaning(cell, mark) for cell in place]
        if None in meanings:
            is_word = np.array([each is None for each in meanings])
            positions = np.where(is_word, is_word.cumsum() - 1, -1)
            column.note_words(list(compress(place, is_word)), positions[codes], first_row)
            column.kind = column.kind or ("" if mark else "words")
        return np.array(meanings, np.float64)[codes]

    def _finish(self, column: _Column, values: Array) -> Text | None:
        if column.pattern:
            return column.clock()
        if UNCOMPUTED in column.words and not column.said.lenient:
            raise self._error(
                column.first_row(UNCOMPUTED),
                column,
                "a formula has no stored value: open the workbook in a spreadsheet, and save it",
            )
        if column.vectors and column is self._target:
            raise self._error(0, column, "the target cannot be a list")
        if column.vectors:
            return None
        if column.is_text(values):
            text = column.text(values)
            kept = column.said.kind or column is self._target or self._request.schema
            if kept or not are_truths(text.levels):
                return text
            values[:] = numbers_of(text)
            return None
        if column.is_coded(values):
            return as_codes(as_words(values), column.width or 0)
        if column.only_gaps() or column.said.lenient:
            return None
        word = next(each for each in column.words if key(each) not in GAPS)
        fault = f"{quote(word)} is not a number"
        if parse_number(word, "." if self._mark == "," else ",") is not None:
            fault += f" in a file whose decimal mark is {quote(self._mark or '.')}"
        raise self._error(
            column.first_row(word),
            column,
            f"{fault}: correct or empty the cell, or `ignore=` the column",
        )

    def _error(self, row: int, column: _Column, fault: str) -> InputError:
        place = f"row {self._row_numbers[row]}, column {quote(column.name)}"
        return InputError(f"{self._source}: {place}: {fault}")

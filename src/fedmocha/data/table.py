"""One device's rows, as read and before the fleet's transform."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.columns import positions
from fedmocha.core.errors import InputError
from fedmocha.core.words import key
from fedmocha.data.stamps import Stamps, levels_of
from fedmocha.protocol.outline import Outlook, Sentinel, Wild

_BLOCK_CELLS = 2**16
_FIRST_KEYS = 6


@dataclass(frozen=True, slots=True)
class Text:
    """A column of words, as positions in its list of distinct values."""

    levels: Sequence[str]
    """A tuple or, for a long clock, `Stamps`."""
    codes: Indices
    """One a row; -1 is an empty cell."""

    def __getitem__(self, which: Indices | slice) -> "Text":
        return Text(self.levels, self.codes[which])

    @property
    def has_a_level_a_row(self) -> bool:
        """In the rows' own order, as a clock has."""
        codes = self.codes
        is_whole = len(codes) == len(self.levels) and not codes[:1].any()
        return is_whole and bool((codes[1:] > codes[:-1]).all())

    def compact(self) -> "Text":
        """Without the levels that no row has."""
        used, codes = np.unique(np.append(self.codes, -1), return_inverse=True)
        return Text(self.levels_at(used[1:]), codes[:-1] - 1)

    def levels_at(self, codes: Indices) -> Sequence[str]:
        if isinstance(self.levels, Stamps):
            return levels_of(self.levels.cells[codes])
        return tuple(self.levels[code] for code in codes.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.str_]:
        """Each row's word, and an empty one for an empty cell."""
        return np.array([*self.levels, ""], np.str_)[self.codes]


@dataclass(frozen=True, slots=True)
class Declaration:
    """What the user says of a column, in place of what would be recognised."""

    kind: str | None = None
    values: tuple[str, ...] = ()
    """All that it may hold, where it is a category."""
    missing: tuple[str, ...] = ()
    """Cells that stand for an empty one."""
    day_first: bool | None = None
    range: tuple[float, float] | None = None
    """Of a number. A cell outside it is wild or, in private training, brought within it."""
    lenient: bool = False
    """A cell that does not fit is empty, so that no row decides whether the others are read."""
    format: str = ""
    """How a time is written, as `strptime` takes it."""
    header: str = ""
    """What files call the column, with `*` for any text, where that is not its name."""
    calendar: bool = False
    """Under a window, the time gives cycles and a trend, as it does in other tables."""
    known: bool = False
    """Under a forecast, its future is known, as a holiday's is."""

    def __repr__(self) -> str:
        """Stored rows are known by a hash of this, so later keys show only where they are set."""
        shown = (
            f"{each.name}={getattr(self, each.name)!r}"
            for place, each in enumerate(fields(self))
            if place < _FIRST_KEYS or getattr(self, each.name) != each.default
        )
        return f"Declaration({', '.join(shown)})"


@dataclass(frozen=True, slots=True)
class Table:
    numbers: Any
    """Rows × numeric columns: a float array with NaN in empty cells, or a SciPy CSR array."""
    names: tuple[str, ...] | None
    """Of the numeric columns. None where the source has none: they are then x0, x1 and so on."""
    target: Any
    """A float array, `Text`, or None for rows that are only to be scored."""
    text: dict[str, Text] = field(default_factory=dict)
    source: str = ""
    """What to call these rows in an error, such as the file's path."""
    groups: Indices | None = None
    """A number for each row. Rows that share one stay on one side of every split."""
    declared: Mapping[str, Declaration] = field(default_factory=dict)
    """For the features that the user has spoken of, by their names here."""
    declared_target: Declaration = Declaration()
    grouped_by: Mapping[str, Text] = field(default_factory=dict)
    """The columns behind `groups`, kept only so that the rows can be written out again."""
    unlabelled: int = 0
    """How many rows of the source were passed over for having no label."""
    places: Indices | None = None
    """Each row's position in the source, if some were passed over."""
    window: str = ""
    """Set where the rows are windows of a stream."""
    step: float = 0.0
    """Of that stream: the mean seconds between its rows, and 0 without a clock."""
    sentinels: tuple[Sentinel, ...] = ()
    """The codes for an empty cell that were found in that stream."""
    wild: tuple[Wild, ...] = ()
    """The cells that were too far from the rest, and have been emptied or passed over."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Of the channels of that stream: the lowest and the highest cell that is believed."""
    leniency: float = 1.0
    """How many times the usual reach a cell must lie out to be wild."""
    reported: Mapping[str, Indices] = field(default_factory=dict)
    """By the key of a column of free text, the only buckets that may be learned from."""
    whole: "Callable[[Callable[[Table], Table] | None], Table] | None" = None
    """Set where these are only the first rows of a long source. It reads all of them, a piece at a
    time through the function that it is given."""
    digest: int = 0
    """Of that whole source."""
    label: str = ""
    """What the source calls the target."""
    outlook: Outlook | None = None
    """Set where each row is one forecast of a series."""
    origins: Array | None = None
    """Of those: rows × the columns that `preprocessing/forecasts/features.py` lists."""

    @property
    def is_derived(self) -> bool:
        """Each row is made of many of the source's, which were cleaned before."""
        return bool(self.window or self.outlook)

    def __len__(self) -> int:
        return int(self.numbers.shape[0])

    @property
    def sparse(self) -> bool:
        return not isinstance(self.numbers, np.ndarray)

    @property
    def headings(self) -> tuple[str, ...]:
        """The names of all columns that have one."""
        return (*(self.names or ()), *self.text)

    def take(self, which: Indices | slice) -> "Table":
        target = None if self.target is None else self.target[which]
        text = {name: column[which] for name, column in self.text.items()}
        groups = None if self.groups is None else self.groups[which]
        by = {name: column[which] for name, column in self.grouped_by.items()}
        places = None if self.places is None else self.places[which]
        return replace(
            self,
            numbers=self.numbers[which],
            target=target,
            text=text,
            groups=groups,
            grouped_by=by,
            places=places,
            origins=None if self.origins is None else self.origins[which],
        )

    def column(self, name: str) -> Text | Array:
        """By any spelling of its name. One that the table lacks is empty."""
        for own, column in self.text.items():
            if key(own) == key(name):
                return column
        at = positions((name,), column_names(self.names, self.numbers.shape[1]))[0]
        if at < 0:
            return np.full(len(self), np.nan)
        cells: Array = (
            self.numbers[:, [at]].toarray().ravel() if self.sparse else self.numbers[:, at]
        )
        return cells

    def without(self, name: str) -> "Table":
        """Less the column that is spelled just so, if there is one."""
        if name not in (names := self.names or ()):
            return replace(self, text={own: each for own, each in self.text.items() if own != name})
        numbers = np.delete(self.numbers, names.index(name), axis=1)
        return replace(self, numbers=numbers, names=tuple(own for own in names if own != name))

    def with_column(self, name: str, column: Text | Array) -> "Table":
        """With this as its last column of words or of numbers, in place of any of that name."""
        rest = self.without(name)
        if isinstance(column, Text):
            return replace(rest, text=rest.text | {name: column})
        names = (*column_names(rest.names, rest.numbers.shape[1]), name)
        return replace(rest, numbers=np.column_stack([rest.numbers, column]), names=names)

    def blocks(self, which: Indices | None, width: int) -> Iterator[tuple[slice, Indices | slice]]:
        """Cut the rows `which` into pieces whose copies, `width` cells a row, stay small.

        Yields each piece's place among those rows, and its rows in this table.
        """
        step = max(16, _BLOCK_CELLS // max(width, 1))
        for start in range(0, len(self if which is None else which), step):
            place = slice(start, start + step)
            yield place, place if which is None else which[place]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {message}" if self.source else message)


def column_names(names: tuple[str, ...] | None, count: int) -> tuple[str, ...]:
    return names or tuple(f"x{i}" for i in range(count))

"""The messages by which a fleet agrees on its columns. `outline.proto` mirrors them."""

from dataclasses import dataclass, field

import numpy as np

from fedmocha.core.arrays import Packed, Singles

RANKS = 33
MOST_SKETCHED_ROWS = 4_096
UNBOUNDED = 2.0**50
"""The end of a range that has none. It is past every cell, and JSON can hold it."""


def _nothing() -> Singles:
    return np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class Welcome:
    """What a device needs in order to set its test rows aside and summarise the others."""

    seed: int
    test_fraction: float
    positive: str | None
    target: str
    """`classes`, `numbers`, or `auto` where the job leaves it to the data."""
    wants_summary: bool
    wants_spreads: bool
    split: str = "ordered"
    salt: int = 0
    """To seal text values with; 0 once the fleet's are settled, and no more are wanted."""
    window: str = ""
    wants_sketch: bool = False
    epsilon: float = 0.0
    delta: float = 0.0
    """The most that a private job asks for; both 0 for any other."""
    digits: int = 0
    """The binary digits that are wanted of many columns' spreads; 0 for exact means and spreads."""
    returning: bool = False
    """A device of this name has taken part before, so its rows may have been spent."""
    without_slopes: bool = False
    """The fleet agreed on its windows before they had slopes."""
    unscaled: bool = False
    """The job takes the columns as they are, so only a cell that is very far out is wild."""
    forecast: str = ""


@dataclass(frozen=True, slots=True)
class Outlook:
    """What is forecast, and how its history is read."""

    steps: int
    step: float
    """In seconds. A month is a twelfth of a year, and is counted by the calendar."""
    target: str
    clock: str
    """The names of those two columns."""
    order: str = ""
    format: str = ""
    """As a `TimeColumn` has them."""
    known: tuple[str, ...] = ()
    """The columns whose future is known."""


@dataclass(frozen=True, slots=True)
class Levels:
    """A text column's name and its distinct values."""

    name: str
    values: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Category:
    """A device's text column."""

    name: str
    values: tuple[str, ...] = ()
    """In clear, and so only those that the user has listed."""
    sealed: tuple[bytes, ...] = ()
    """Each can be read once a second device has sent the same value."""
    declared: bool = False
    """The user says that they are kinds, and no identifiers."""


@dataclass(frozen=True, slots=True)
class TimeColumn:
    """A time column, of one device or of the fleet."""

    name: str
    harmonics: tuple[int, ...]
    """Of the day, the week, the month and the year."""
    centre: float
    spread: float
    """Both in seconds, and 0 where there can be no trend."""
    order: str = ""
    """`day` or `month`, whichever its dates start with; on a device, also `ambiguous`."""
    zone: str = ""
    """That of the clock on the wall, such as `+09:00`; empty where the dates name none."""
    range: tuple[float, ...] = ()
    """The earliest and the latest time that is believed, in seconds; empty for any."""
    format: str = ""
    """How its dates are written, if the user has said."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A column of free text, of one device or of the fleet."""

    name: str
    rows: int
    buckets: tuple[int, ...]
    """Hashes of words and of pairs of words, in rising order."""
    counts: tuple[int, ...]
    """The rows that fill each."""


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A column that is not learned from."""

    name: str
    reason: str
    """`counter`, `clock`, `identifiers`, `group` or, on one device, `nearly empty`."""


@dataclass(frozen=True, slots=True)
class Sentinel:
    """A number that stands for an empty cell in one column."""

    name: str
    value: float


@dataclass(frozen=True, slots=True)
class Wild:
    """How many of a column's cells lie too far from the rest to be believed."""

    name: str
    """Empty for the target."""
    cells: int


@dataclass(frozen=True, slots=True)
class Hint:
    """A column that suggests a mistake."""

    name: str
    kind: str
    """`leak` if it gives the target away, or `long` if it says which sensor a row is of."""


@dataclass(frozen=True, slots=True)
class Range:
    """The cells that are believed in one of a device's columns."""

    column: int
    """Its place among the Schema's `ranges`."""
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Summary:
    """A device's training rows in outline, from which the fleet's Schema is agreed."""

    rows: int
    names: tuple[str, ...]
    """Of the numeric columns; empty where they have none."""
    sparse: bool
    means: Packed
    spreads: Packed
    """Standard deviations; empty unless asked for."""
    empty_cells: tuple[int, ...]
    """For each numeric column; empty where there are none."""
    text: tuple[Category, ...]
    classes: tuple[str, ...]
    """The labels seen; empty where the target can only be a quantity."""
    class_counts: tuple[int, ...]
    positive: str | None
    """The label that this device sets against the rest, if it does."""
    target_mean: float | None
    """None where the target can only be classes."""
    target_spread: float | None
    target_size: float = 0.0
    """A power of two above the targets' root mean square, test rows included."""
    classes_declared: bool = False
    """The user says that every label is a class."""
    test_rows: int = 0
    unlabelled_rows: int = 0
    left_out: tuple[LeftOut, ...] = ()
    sentinels: tuple[Sentinel, ...] = ()
    times: tuple[TimeColumn, ...] = ()
    free_text: tuple[Vocabulary, ...] = ()
    window: str = ""
    sketch: Singles = field(default_factory=_nothing)
    """Numeric columns × groups of rows, for the fleet's quantiles. Empty unless asked for."""
    sealed_labels: tuple[bytes, ...] = ()
    """Those of too few rows to be among `classes`. Each can be read once a second device has it."""
    sealed_counts: tuple[int, ...] = ()
    wild: tuple[Wild, ...] = ()
    ranges: Packed = field(default_factory=_nothing)
    """Laid out as the Schema's. Both ends are 0 where too few cells vary to give one."""
    declared_ranges: tuple[int, ...] = ()
    """The places of those that the user gave."""
    never_negative: bool = False
    """The target is a quantity, and no row has it below 0."""
    step: float = 0.0
    """Seconds between the rows of a stream; 0 without windows or a clock."""
    hints: tuple[Hint, ...] = ()
    outlook: Outlook | None = None


@dataclass(frozen=True, slots=True)
class DeviceScaling:
    """Where one device's numbers are read otherwise than the fleet's."""

    columns: tuple[int, ...]
    means: tuple[float, ...]
    """Its own for those columns, in place of the fleet's."""
    gains: tuple[float, ...]
    """Bring its deviations from them to the fleet's size."""
    target_mean: float
    target_gain: float
    sentinels: tuple[Sentinel, ...]
    """Besides the fleet's."""
    target_far: bool = False
    """Its target seems to be in other units, and not just of a size of its own."""
    ranges: tuple[Range, ...] = ()
    times: tuple[TimeColumn, ...] = ()
    """Both in place of the fleet's, for those columns."""
    never_negative: bool = False
    """In place of the fleet's."""
    step: float = 0.0
    """Seconds between the rows of its stream, where the fleet's devices differ in that; else 0."""
    quantiles: tuple[float, ...] = ()
    """`RANKS` for each of its `columns` that is unshared; or empty."""
    withheld: tuple[str, ...] = ()
    """Columns of a `sole` schema that it lacks, and for which it gets stand-ins."""


@dataclass(frozen=True, slots=True)
class Schema:
    """The fleet's columns, classes and statistics, fixed when training starts."""

    names: tuple[str, ...]
    means: Packed
    spreads: Packed
    text: tuple[Levels, ...]
    classes: tuple[str, ...]
    """Empty for a regression. Of two, the last is +1."""
    class_shares: tuple[float, ...]
    positive: str | None
    target_mean: float
    target_spread: float
    left_out: tuple[LeftOut, ...] = ()
    """Columns without names keep their place, and get no weight."""
    sentinels: tuple[Sentinel, ...] = ()
    rare_labels: tuple[str, ...] = ()
    """Labels that are no class. Their rows count as unlabelled."""
    scaling: DeviceScaling | None = None
    """Only in the copy of a device that needs them."""
    times: tuple[TimeColumn, ...] = ()
    free_text: tuple[Vocabulary, ...] = ()
    window: str = ""
    optional: tuple[str, ...] = ()
    """Columns that some device lacks, and so rows to be scored may too."""
    quantiles: Singles = field(default_factory=_nothing)
    """Numeric columns × `RANKS`. Empty unless ranks may be wanted."""
    target_sizes: tuple[float, ...] = ()
    """Where each device learns in its own scale: the usual spread, and the variance of its log."""
    sparse: bool = False
    """Some device's numbers are."""
    ranges: Packed = field(default_factory=_nothing)
    """The lowest cell that is believed in each numeric column, or each channel of a stream, and in
    the target; then the highest. Empty where every cell is."""
    never_negative: bool = False
    """The target is a quantity, and no device has it below 0."""
    steps: tuple[float, ...] = ()
    """The least and the most seconds between the rows of a device's stream, if any has a clock."""
    unshared: tuple[int, ...] = ()
    """Numeric columns that one device alone has. Their figures here are stand-ins, and they are
    read only by a device whose `scaling` has its own."""
    sole: bool = False
    """It was agreed by a single device, and so all of its figures are that device's."""
    outlook: Outlook | None = None
    """Set where the rows are forecasts."""


@dataclass(frozen=True, slots=True)
class Features:
    """How the Schema's columns become the design matrix."""

    scale: str
    components: int = 0
    """Random Fourier features; 0 is a linear model."""
    width: float = 0.0
    """Of the kernel, in typical distances between rows."""
    seed: int = 0
    trend: bool = False

    def __repr__(self) -> str:
        """Stored stages are known by a hash of this, which must hold for those without a trend."""
        shown = ("scale", "components", "width", "seed", *["trend"] * self.trend)
        return f"Features({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

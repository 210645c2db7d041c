"""What the two halves of boosted trees say to each other."""

from dataclasses import dataclass, field

from fedmocha.core.arrays import Singles, no_singles
from fedmocha.models.forest import BinEdges
from fedmocha.protocol.messages import Payload


@dataclass(frozen=True, slots=True)
class TreeSettings(Payload):
    baseline: str
    """The one that the stage serves, or empty."""


@dataclass(frozen=True, slots=True)
class Alone(Payload):
    """Stands for the work on a device's own forest, and for that forest, which never leaves."""


@dataclass(frozen=True, slots=True)
class TreeBatch:
    """The trees that one round adds to each trial, in the formats of `models/forest.py`."""

    id: int
    trees: tuple[bytes, ...]
    """Empty where the device has measured them, and so has them."""
    shared: tuple[bytes, ...]
    """The fleet's values in their leaves; empty while they are being measured."""


@dataclass(frozen=True, slots=True)
class Boosting(Payload):
    """A round of trees. The forest is bin edges and then batches, each named by an id."""

    bin_edges: BinEdges | None
    """For a device that holds nothing."""
    held: int
    """The batches that the device is taken to hold."""
    after: int
    """The id of the last of them or, with none, of the bin edges. 0 asks for a sketch."""
    settled: tuple[TreeBatch, ...]
    """All that follow."""
    reported: int
    """The batches whose outcome the coordinator has had from the device."""
    measure: TreeBatch | None
    grow: int
    """Trees for each trial."""
    shrinkage: float
    """Of the device's values towards the fleet's."""
    forest: int
    """The id of the bin edges, which tells this forest from an earlier one."""
    check: bool = False
    """The device is to compare the finished forest with trees of its own."""


@dataclass(frozen=True, slots=True)
class Sketch:
    """A device's part in the bin edges."""

    columns: tuple[int, ...]
    points: Singles
    """Columns × groups, as `preprocessing/quantiles.py` has them."""
    spread: float
    """Of a regression's target."""


@dataclass(frozen=True, slots=True)
class Growth(Payload):
    """The work done on one Boosting. Each tuple has an item for each trial, or is empty."""

    rows: int = 0
    sketch: Sketch | None = None
    reached: int = 0
    """The batches that the device has applied."""
    values: tuple[bytes, ...] = ()
    """In a final stage: its own values in those that it had not reported."""
    starts: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    """A regression predicts the start plus the scale times the sum of the values."""
    sums: tuple[bytes, ...] = ()
    """Of the gradients, and then of the hessians, in the leaves to be measured."""
    trees: tuple[bytes, ...] = ()
    need: float = 0.0
    """The mean size of its gradients."""
    applied: int = 0
    """The batches that it applied in this round."""
    validation: Singles = field(default_factory=no_singles)
    """In tuning: batches newly reported × shrinkages × trials × `protocol/validation.py`'s sums."""
    folds: Singles = field(default_factory=no_singles)
    """And each fold's own sums."""
    errors: Singles = field(default_factory=no_singles)
    """In answer to a check: its error with the forest, and at most what it would be alone."""


@dataclass(frozen=True, slots=True)
class Forest(Payload):
    """A model of trees."""

    last: int
    """The id of the last batch. With no `bin_edges`, the device has its model already."""
    shrinkage: float
    bin_edges: BinEdges | None = None
    trees: tuple[bytes, ...] = ()
    """For each trial; for a device that took no part, of the first alone."""
    values: tuple[bytes, ...] = ()
    """The device's own or, if it took no part, the fleet's."""
    to_adapt: bool = False
    """The values are the fleet's, and the device is to find its own."""

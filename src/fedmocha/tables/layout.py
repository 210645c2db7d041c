"""What is asked of a table, and which of its columns answers to what."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.messages import Schema
from fedmocha.core.table import column_names
from fedmocha.core.words import key, listing, quote
from fedmocha.tables.values import check_names


class NoTargetError(InputError):
    """A file has no column for the target, so it may not be a table at all."""


@dataclass(frozen=True)
class Request:
    label: str | None = None
    ignore: Sequence[str] = ()
    device_column: str | None = None
    need_target: bool = True
    schema: Schema | None = None
    """A trained model's: its columns alone are read, each as the kind that it had in training."""
    ignored: set[str] = field(default_factory=set)
    """Grows by each name of `ignore` that a file turns out to have."""

    @property
    def target(self) -> str:
        return self.label or "label"

    def known_names(self) -> set[str]:
        """Keys by which the header can be told from other rows."""
        names = [self.target, *self.ignore, *self.numbers, *self.words]
        return set(map(key, [*names, self.device_column] if self.device_column else names))

    @property
    def numbers(self) -> tuple[str, ...]:
        return column_names(self.schema.names, len(self.schema.means)) if self.schema else ()

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema.text) if self.schema else ()

    def kept(self, names: Sequence[str]) -> list[str]:
        self.ignored.update(among(self.ignore, names))
        return without(names, self.ignore)

    def check_ignored(self, source: object) -> None:
        """A mistyped --ignore would let in the very column that was meant to stay out."""
        if unknown := [name for name in self.ignore if name not in self.ignored]:
            raise InputError(f"{source} has no column {listing(unknown)} to --ignore")


@dataclass(frozen=True)
class Layout:
    """Positions in the header."""

    features: list[int]
    target: int | None
    device: int | None


def lay_out(header: Sequence[str], request: Request, source: str) -> Layout:
    """Columns whose name is empty are left out."""
    if len(header) > MAX_FEATURES:
        raise InputError(f"{source} has {len(header):,} columns, and the limit is {MAX_FEATURES:,}")
    names = [name for name in header if name]
    kept = request.kept(names)
    check_names(kept, source)
    where = {key(name): i for i, name in enumerate(header) if name}
    target, device = where.get(key(request.target)), None
    if target is None and request.need_target:
        raise NoTargetError(
            f"{source} has no column {quote(request.target)}: name the target with --label. "
            f"Its columns are {_ends(names)}"
        )
    if request.device_column:
        device = where.get(key(request.device_column))
        if device is None:
            raise InputError(
                f"{source} has no column {quote(request.device_column)} for --device-column. "
                f"Its columns are {_ends(names)}"
            )
        if device == target:
            raise InputError("--device-column and --label name the same column")
    features = [where[key(name)] for name in kept if where[key(name)] not in (target, device)]
    if schema := request.schema:
        wanted = request.numbers + request.words
        missing = without(wanted, kept)
        if not missing:
            features = [where[key(name)] for name in wanted]
        # A model that was trained on columns without names can only go by their order.
        elif schema.names or schema.text or not len(missing) == len(wanted) == len(features):
            raise InputError(f"{source} lacks the model's columns {listing(missing)}")
    return Layout(features, target if request.need_target else None, device)


def _ends(names: Sequence[str]) -> str:
    """A target is most often among the first columns or the last."""
    return (
        listing(names, 30)
        if len(names) <= 30
        else f"{listing(names[:20], 20)} … {listing(names[-5:])}"
    )

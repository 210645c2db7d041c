"""What is asked of a table, and which of its columns answers to what."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.words import key, listing, quote
from fedmocha.data.table import Declaration, Table
from fedmocha.preprocessing.kinds.time import gives_inputs
from fedmocha.preprocessing.kinds.vector import element_of
from fedmocha.preprocessing.schema import numeric_sources, other_names
from fedmocha.protocol.outline import Schema
from fedmocha.tables.clocks import date_part, joined_name, named_pairs
from fedmocha.tables.declarations import OTHERS, Declarations
from fedmocha.tables.streams import Spans, open_lines
from fedmocha.tables.values import check_names

_UNSAID = Declaration()


class NoTargetError(InputError):
    """A file has no column for the target, so it may not be a table at all."""


class NoRowsError(InputError):
    """A file is empty, or has only its header."""


@dataclass
class Header:
    """A text file's header, which stands in once a rotation has left the file without one."""

    cells: list[str] = field(default_factory=list)
    separator: str = ""
    on_top: bool = False
    """No title came before it."""


@dataclass(frozen=True)
class Request:
    label: str | None = None
    ignore: Sequence[str] = ()
    device_column: str | None = None
    need_target: bool = True
    schema: Schema | None = None
    """A trained model's schema. Only its columns are read, each as its kind in training."""
    columns: Mapping[str, Declaration] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)
    """Grows by the key of each name in `ignore` or `columns` that a file turns out to have."""
    sink: Callable[[Table], object] | None = None
    """Takes a long file's rows a piece at a time. The reader then returns only the last."""
    piece_cells: float = math.inf
    """Cuts those pieces shorter."""
    without_arrow: bool = False
    """Text is read at a third of the speed, and Arrow's 11 MB of code are not loaded."""
    unlabelled: bool = False
    """Rows without a label are kept."""
    spans: Spans = ()
    suffix: str = ""
    """The format of a file whose name does not end in it, as `rows.csv.1` does not."""
    header: Header | None = None
    """Is used for a file that has none, and becomes that of a file that has one."""
    rotated: bool = False
    """The file may have been emptied under its logger, so its first line may be half of one."""
    bad_lines: frozenset[int] | None = None
    """The numbers of lines to pass over. If given, so is a last line that has no end."""

    @property
    def target(self) -> str:
        return self.label or "label"

    @property
    def encoding(self) -> str:
        return self.columns.encoding if isinstance(self.columns, Declarations) else ""

    @cached_property
    def lenient(self) -> bool:
        """Whether a row that cannot be read is passed over, as private training needs."""
        return any(each.lenient for each in self.columns.values())

    @contextmanager
    def open_lines(self, path: Path) -> Iterator[Iterator[str]]:
        with open_lines(path, self.spans, self.encoding, lenient=self.lenient) as lines:
            if (bad := self.bad_lines) is None:
                yield lines
            else:
                yield (
                    line if line.endswith(("\n", "\r")) and number not in bad else "\n"
                    for number, line in enumerate(lines, 1)
                )

    def renamed(self, header: str) -> str:
        """The name of the declaration whose `header` fits this one, if there is any."""
        for name, pattern in self._headers:
            if header and pattern.fullmatch(key(header)):
                return name
        return header

    @cached_property
    def _headers(self) -> list[tuple[str, re.Pattern[str]]]:
        return [
            (name, re.compile(".*".join(map(re.escape, key(said.header).split("*")))))
            for name, said in self.columns.items()
            if said.header
        ]

    def known_names(self) -> set[str]:
        """Keys by which the header can be told from other rows."""
        names = [self.target, *self.ignore, *self.columns, *self.numbers, *self.words]
        return set(map(key, [*names, self.device_column or OTHERS])) - {OTHERS}

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return tuple(numeric_sources(self.schema)) if self.schema else ()

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The model's columns that are not numbers: categories, times and free text."""
        return other_names(self.schema) if self.schema else ()

    @cached_property
    def _by_key(self) -> dict[str, Declaration]:
        ignored = dict.fromkeys(map(key, self.ignore), Declaration("ignore"))
        declared = {key(name): each for name, each in self.columns.items()}
        # A model keeps the format that its times were declared to have.
        formatted = [line for line in self.schema.times if line.format] if self.schema else []
        for line in formatted:
            for name in (key(line.name), key(date_part(line.name))):
                said = declared.get(name, _UNSAID)
                declared[name] = replace(said, kind="time", format=said.format or line.format)
        return declared | ignored

    @property
    def declares_any(self) -> bool:
        return bool(self._by_key)

    def declared(self, feature: str) -> Declaration | None:
        if key(feature) not in self._by_key and (element := element_of(feature)):
            feature = element[0]
        return self._by_key.get(key(feature), self.columns.get(OTHERS))

    def times_of_day(self, names: Sequence[str]) -> set[str]:
        """The columns that may be the time of day to another's date."""
        pairs = [] if self.lenient else named_pairs(tuple(names))
        return {
            time
            for date, time in pairs
            if (self.declared(time) or _UNSAID).kind in (None, "time")
            and (not self.schema or among([joined_name(date, time)], self.words))
        }

    def sources(self, present: Sequence[str]) -> list[str]:
        """The model's columns, as a table with the `present` ones would hold them."""
        elements = {name: element_of(name) for name in without(self.numbers, present)}
        parts = {name: [element[0]] for name, element in elements.items() if element}
        pairs = {key(joined_name(*pair)): list(pair) for pair in named_pairs(tuple(present))}
        parts |= {n: pairs[key(n)] for n in without(self.words, present) if key(n) in pairs}
        return list({part: 0 for n in self.numbers + self.words for part in parts.get(n, [n])})

    def declared_target(self) -> Declaration:
        found = (each for name, each in self.columns.items() if key(name) == key(self.target))
        said = next(found, _UNSAID)
        if self.lenient and said.kind is None:
            said = replace(said, kind="category", lenient=True)
        if self.need_target and said.kind not in (None, "number", "category"):
            raise InputError(f"{quote(self.target)} is the target: its kind cannot be {said.kind}")
        return said

    def kept(self, names: Sequence[str]) -> list[str]:
        self.seen.update(key(element[0]) for element in map(element_of, names) if element)
        self.seen.update(self._by_key.keys() & map(key, names))
        return [name for name in names if (self.declared(name) or _UNSAID).kind != "ignore"]

    def check_found(self, source: object) -> None:
        """A mistyped name would let in the very column that was meant to stay out."""
        if unknown := without(self.ignore, self.seen):
            raise InputError(f"{source} has no column {listing(unknown)} to `ignore=`")
        self.check_declared(source)

    def check_declared(self, source: object) -> None:
        """Rows that are only to be scored need no target, and no column that the model lacks."""
        spare = () if self.need_target else ("group", "ignore")
        names = [name for name, each in self.columns.items() if each.kind not in spare]
        if unknown := without(names, {*self.seen, OTHERS, self.target}):
            hint = "" if self.need_target or self.label else ": if it is the target, give `label=`"
            raise InputError(f"{source} has no column {listing(unknown)} of `columns=`{hint}")


@dataclass(frozen=True)
class Layout:
    """Positions in the header."""

    features: list[int]
    groups: list[int]
    """The `features` that are group columns."""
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
            f"{source} has no column {quote(request.target)}: name the target with `label=`. "
            f"Its columns are {_ends(names)}"
        )
    if request.device_column:
        device = where.get(key(request.device_column))
        if device is None:
            raise InputError(
                f"{source} has no column {quote(request.device_column)} for `device_column=`. "
                f"Its columns are {_ends(names)}"
            )
        if device == target:
            raise InputError("`device_column=` and `label=` name the same column")
    features = [where[key(name)] for name in kept if where[key(name)] not in (target, device)]
    groups = [i for i in features if (request.declared(header[i]) or _UNSAID).kind == "group"]
    if schema := request.schema:
        present = without(kept, [header[i] for i in groups])
        wanted = request.sources(present)
        idle = [each.name for each in schema.times if not gives_inputs(each)]
        missing = without(wanted, [*present, *schema.optional, *idle])
        if not missing:
            features = [where[key(name)] for name in among(wanted, present)] + groups
        # A model that was trained on columns without names can only go by their order.
        elif (
            schema.names
            or request.words
            or not len(missing) == len(wanted) == len(features) - len(groups)
        ):
            raise InputError(f"{source} lacks the model's columns {listing(missing)}")
    return Layout(features, groups, target if request.need_target else None, device)


def _ends(names: Sequence[str]) -> str:
    """A listing of the first columns and the last, where the target most often is."""
    if len(names) <= 30:
        return listing(names, 30)
    return f"{listing(names[:20], 20)} … {listing(names[-5:])}"

"""A device's rows as a job uses them: cleaned, with the test rows set aside."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.device_agent.guards import outline_guards
from fedmocha.device_agent.splits import Splits
from fedmocha.preprocessing.batches import TableBatch, batches_of
from fedmocha.preprocessing.cleaning import (
    Cleaned,
    are_plain,
    clean,
    with_targets,
    without_lone_cells,
)
from fedmocha.preprocessing.cover import NO_COVER
from fedmocha.preprocessing.forecasts.training import training_rows
from fedmocha.preprocessing.hints import hints_of
from fedmocha.preprocessing.kinds.dates import zone_of
from fedmocha.preprocessing.kinds.text import free_text_columns, outline_free_text
from fedmocha.preprocessing.kinds.time import (
    idle_line,
    outline_times,
    read_times,
    time_columns,
    when_recorded,
)
from fedmocha.preprocessing.ranges import declared_range
from fedmocha.preprocessing.sound_rows import time_positions, without_wild_times
from fedmocha.preprocessing.summary import class_codes, have_classes, may_be_quantity, summarize
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wild_cells import rows_to_set_aside
from fedmocha.preprocessing.windows import training_windows
from fedmocha.protocol.outline import LeftOut, Summary, TimeColumn, Vocabulary, Welcome

_UNSCALED_LENIENCY = 10.0
_terms = attrgetter(
    "seed",
    "test_fraction",
    "split",
    "target",
    "positive",
    "unscaled",
    "window",
    "without_slopes",
    "forecast",
)


def _target(welcome: Welcome) -> str:
    # One label against the rest may be asked of any target, a quantity included.
    return welcome.target if welcome.positive is None else "auto"


def _judged_for(table: Table, welcome: Welcome) -> Table:
    return replace(table, leniency=_UNSCALED_LENIENCY) if welcome.unscaled else table


def rows_for(table: Table, welcome: Welcome) -> Table:
    """All of a device's rows, or its windows or forecasts. There may be none of those."""
    if not welcome.window:
        table = replace(table.whole(None), label=table.label) if table.whole else table
        return training_rows(table, welcome.forecast) if welcome.forecast else table
    cut = partial(_windows, welcome=welcome)
    return table.whole(cut) if table.whole else cut(table)


def _windows(stream: Table, welcome: Welcome) -> Table:
    stream, _ = without_wild_times(_judged_for(stream, welcome))
    slopes = not welcome.without_slopes
    windows = training_windows(stream, welcome.window, _target(welcome), slopes=slopes)
    ranged = {name: said for name, said in stream.declared.items() if declared_range(said)}
    return replace(windows, declared={**ranged, **windows.declared})


def _time_line(table: Table, name: str, times: Array, order: str) -> TimeColumn:
    said = table.declared.get(name, Declaration())
    if table.window and not said.calendar:
        # A window's model is not to learn when it was recorded.
        return replace(idle_line(name, order), format=said.format)
    line = outline_times(name, times, order, trend=name in table.declared and not table.window)
    line = replace(line, range=said.range) if said.range else line
    return replace(line, format=said.format, zone=zone_of(name, table.column(name), said))


class _Findings(NamedTuple):
    cleaned: Cleaned
    when: Array | None = None
    """When each row was recorded."""
    times: tuple[TimeColumn, ...] = ()
    free_text: tuple[Vocabulary, ...] = ()
    apart: Mapping[str, Text] = {}
    """The dates and the free text, which are no categories and are not in the cleaned table."""


def _inspect(table: Table, classes: Indices | None) -> _Findings:
    table, spoiled = without_wild_times(table)
    dates = {name: table.text[name] for name in time_columns(table) if name in table.text}
    free_text = {name: table.text[name] for name in free_text_columns(table)}
    apart = dates | free_text
    rest = replace(table, text={name: own for name, own in table.text.items() if name not in apart})
    cleaned = clean(rest, classes, times=time_positions(table))
    clocks = [i for i, kind in cleaned.counters.items() if kind == "clock"]
    if cleaned.table.wild or cleaned.sentinels:
        table = replace(table, numbers=cleaned.table.numbers)
    read = {name: read_times(table, name) for name in time_columns(table, clocks)}
    times = tuple(_time_line(table, name, *each) for name, each in read.items())
    when = when_recorded({name: each[0] for name, each in read.items()})
    spoiled += cleaned.spoiled
    cleaned = cleaned._replace(spoiled=spoiled, times=None if table.window else when)
    vocabularies = tuple(outline_free_text(name, column) for name, column in free_text.items())
    return _Findings(cleaned, when, times, vocabularies, apart)


class Dataset:
    """Nothing is worked out until it is wanted, so that `summaries_of` can screen many at once."""

    def __init__(self, table: Table, welcome: Welcome, min_rows: int, name: str) -> None:
        self.seed, self.cover = welcome.seed, NO_COVER
        self._source, self._welcome = _judged_for(table, welcome), welcome
        self._min_rows, self._name = min_rows, name
        self._plain = table.outlook is not None and not table.text
        """The rows are known to need no cleaning."""

    @cached_property
    def _given(self) -> Table:
        """The rows that have a target."""
        # The label that is set against the rest may be any number, however far from the others.
        asked = self._welcome.target if self._welcome.positive is None else "classes"
        return self._source if self._plain else with_targets(self._source, asked)

    @cached_property
    def _classes(self) -> Indices | None:
        return class_codes(self._given, _target(self._welcome))

    @cached_property
    def _findings(self) -> _Findings:
        if self._plain:
            return _Findings(Cleaned(self._source))
        return _inspect(self._given, self._classes)

    @cached_property
    def splits(self) -> Splits:
        cleaned, apart = self._findings.cleaned, self._findings.apart
        if free_text := {each.name: apart[each.name] for each in self._findings.free_text}:
            whole = replace(cleaned.table, text=cleaned.table.text | free_text)
            cleaned = cleaned._replace(table=whole)
        return Splits(cleaned, self._classes, self._welcome.split, self.seed, self._name)

    @cached_property
    def _held_out(self) -> tuple[Indices | None, Indices | None]:
        """Rows with a wild cell are not tested on. A mean in that cell's place would blur the fit
        of a quantity too, whereas a class is still learned from the row's other cells."""
        train = test = None
        if self._welcome.test_fraction:
            train, test = self.splits.hold_out(self._welcome.test_fraction, self._min_rows)
        if not (spoiled := self._findings.cleaned.spoiled):
            return train, test
        aside = rows_to_set_aside(spoiled, len(self._given))
        if test is not None and not len(test := np.setdiff1d(test, aside)):
            test = None
        if len(aside) and self._classes is None:
            kept = np.setdiff1d(np.arange(len(self._given)) if train is None else train, aside)
            if len(kept) >= max(self._min_rows, FEWEST_ROWS):
                train = kept
        return train, test

    @cached_property
    def train(self) -> Indices | None:
        """None for all of the rows."""
        return self._held_out[0]

    @cached_property
    def test(self) -> Indices | None:
        return self._held_out[1]

    @cached_property
    def _shown(self) -> tuple[Table, tuple[LeftOut, ...]]:
        """The table that is summarised, and its columns that are too empty to be."""
        return without_lone_cells(self._findings.cleaned.table, self._held_out[0])

    @cached_property
    def table(self) -> Table:
        table, found = self._shown[0], self._findings
        if not found.apart:
            return table
        # What a single row holds stays out of v, as it does out of the summary.
        reported = {key(each.name): np.array(each.buckets, np.int32) for each in found.free_text}
        return replace(table, text={**table.text, **found.apart}, reported=reported)

    @property
    def identifiers(self) -> list[str]:
        """The columns that have been emptied for naming people or things."""
        left_out = self._findings.cleaned.left_out
        return [each.name for each in left_out if each.reason == "identifiers"]

    @staticmethod
    def alike(one: Welcome, other: Welcome) -> bool:
        """Whether the same rows make the same dataset under both."""
        return bool(_terms(one) == _terms(other))

    @cached_property
    def hashes(self) -> RowHashes:
        return row_hashes(self._given)

    def _kind_to_screen(self) -> Hashable | None:
        """Tables of one kind and shape can be batched, and None is for one that cannot."""
        table = self._source
        declared = table.declared or table.declared_target.range
        if declared or table.text or table.is_derived or table.target is None:
            return None
        return table.names or ()

    def _kind_to_summarise(self) -> Hashable | None:
        if self._findings.when is not None or self._source.is_derived or not self.cover.exact:
            return None
        training = None if self.train is None else len(self.train)
        return training, self.cover.fewest_rows, self._source.declared_target

    def _own_fields(self) -> dict[str, Any]:
        """Those of the Summary that say what the cleaning found."""
        found, source, (table, lone) = self._findings, self._source, self._shown
        left_out = [*lone, *found.cleaned.left_out]
        left_out += [LeftOut(name, "group") for name in table.grouped_by]
        unlabelled = source.unlabelled
        if self._given is not source:
            wild = sum(each.cells for each in self._given.wild[len(source.wild) :])
            unlabelled += len(source) - len(self._given) - wild
        return {
            "times": found.times,
            "free_text": found.free_text,
            "left_out": tuple({each.name: each for each in left_out}.values()),
            "sentinels": found.cleaned.sentinels + table.sentinels,
            "test_rows": 0 if self.test is None else len(self.test),
            "unlabelled_rows": unlabelled,
        }

    def _not_read(self) -> set[int]:
        """The numeric columns that are no readings."""
        times = time_positions(self.table) if self._findings.times else ()
        return {*self._findings.cleaned.counters, *times}

    def labelled(self, transform: Transform) -> tuple[Indices | None, Indices | None]:
        """The training rows, None for all, and the test rows, without those of rare labels."""
        train, test, known = self.train, self.test, transform.labelled(self.table)
        if known is None:
            return train, test
        train = np.flatnonzero(known) if train is None else train[known[train]]
        test = None if test is None or not known[test].any() else test[known[test]]
        return (train, test) if len(train) else (self.train, self.test)


def summaries_of(
    datasets: Sequence[Dataset], welcome: Welcome, names: Sequence[str | None]
) -> list[Summary]:
    """What each device of a group reports of its rows. A real agent is a group of one."""
    sources = [each._source for each in datasets]
    for places, batch in batches_of(sources, [each._kind_to_screen() for each in datasets]):
        if len(batch) > 1:  # Screening one table would cost as much as cleaning it.
            for place in compress(places, are_plain(batch)):
                datasets[place]._plain = True
    tables = [each._shown[0] for each in datasets]
    summaries: dict[int, Summary] = {}
    for places, batch in batches_of(tables, [each._kind_to_summarise() for each in datasets]):
        members = [datasets[place] for place in places]
        found = _summaries(members, batch, welcome, [names[place] for place in places])
        summaries.update(zip(places, found, strict=True))
    return [summaries[place] for place in range(len(datasets))]


def _summaries(
    members: Sequence[Dataset], batch: TableBatch, welcome: Welcome, names: Sequence[str | None]
) -> list[Summary]:
    first = members[0]
    when, classes = first._findings.when, have_classes(batch, _target(first._welcome))
    fields = outline_guards(batch, when, regression=may_be_quantity(batch.first, welcome))
    hints = hints_of(batch, classes, when, [each._not_read() for each in members])
    for own, member, own_hints in zip(fields, members, hints, strict=True):
        own.update(member._own_fields(), hints=own_hints)
    return summarize(batch, [each.train for each in members], welcome, names, first.cover, fields)

"""A device's rows as a job uses them: cleaned, with the test rows set aside."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.table import Declaration, Table
from fedmocha.device_agent.guards import outline_guards
from fedmocha.device_agent.splits import Splits
from fedmocha.preprocessing.cleaning import clean, with_targets, without_lone_cells
from fedmocha.preprocessing.cover import NO_COVER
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
from fedmocha.preprocessing.summary import class_codes, summarize
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wild_cells import rows_to_set_aside
from fedmocha.preprocessing.windows import training_windows
from fedmocha.protocol.outline import LeftOut, Summary, TimeColumn, Welcome

_UNSCALED_LENIENCY = 10.0


def _terms(welcome: Welcome) -> tuple[object, ...]:
    split = welcome.seed, welcome.test_fraction, welcome.split
    return (
        *split,
        welcome.target,
        welcome.positive,
        welcome.unscaled,
        welcome.window,
        welcome.without_slopes,
    )


def _target(welcome: Welcome) -> str:
    # One label against the rest may be asked of any target, a quantity included.
    return welcome.target if welcome.positive is None else "auto"


def _judged_for(table: Table, welcome: Welcome) -> Table:
    return replace(table, leniency=_UNSCALED_LENIENCY) if welcome.unscaled else table


def rows_for(table: Table, welcome: Welcome) -> Table:
    """All of a device's rows or, if the job has windows, those. There may be none of these."""
    if not welcome.window:
        return table.whole(None) if table.whole else table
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


class Dataset:
    def __init__(self, table: Table, welcome: Welcome, min_rows: int, name: str) -> None:
        self.seed, self.cover = welcome.seed, NO_COVER
        table = _judged_for(table, welcome)
        # The label that is set against the rest may be any number, however far from the others.
        asked = welcome.target if welcome.positive is None else "classes"
        self._given = given = with_targets(table, asked)
        wild_targets = sum(each.cells for each in given.wild[len(table.wild) :])
        self._unlabelled = table.unlabelled + len(table) - len(given) - wild_targets
        table, spoiled = without_wild_times(given)
        classes = class_codes(table, _target(welcome))
        dates = [name for name in time_columns(table) if name in table.text] if table.text else []
        free_text = {name: table.text[name] for name in free_text_columns(table)}
        self._apart = {name: table.text[name] for name in dates} | free_text
        cleaned = clean(self._plain(table), classes, times=time_positions(table))
        clocks = [i for i, kind in cleaned.counters.items() if kind == "clock"]
        if cleaned.table.wild or cleaned.sentinels:
            table = replace(table, numbers=cleaned.table.numbers)
        read = {name: read_times(table, name) for name in time_columns(table, clocks)}
        self._times = tuple(_time_line(table, name, *each) for name, each in read.items())
        self._free_text = tuple(outline_free_text(*each) for each in free_text.items())
        self._cleaned, self._classes, self._when = cleaned, classes, None
        if read or free_text:
            self._when = times = when_recorded({name: each[0] for name, each in read.items()})
            whole = replace(cleaned.table, text=cleaned.table.text | free_text)
            cleaned = replace(cleaned, table=whole, times=None if table.window else times)
        self.splits = Splits(cleaned, classes, welcome.split, welcome.seed, name)
        self.train, self.test = self.splits.hold_out(welcome.test_fraction, min_rows)
        if spoiled or cleaned.spoiled:
            self._set_aside(rows_to_set_aside(spoiled + cleaned.spoiled, len(table)), min_rows)
        self.table, self._lone = without_lone_cells(self._cleaned.table, self.train)
        if self._apart:
            # What a single row holds stays out of v, as it does out of the summary.
            reported = {
                key(each.name): np.array(each.buckets, np.int32) for each in self._free_text
            }
            self.table = replace(self.table, text=self.table.text | self._apart, reported=reported)

    def _set_aside(self, rows: Indices, min_rows: int) -> None:
        """Rows with a wild cell are not tested on. A mean in that cell's place would blur the fit
        of a quantity too, whereas a class is still learned from the row's other cells."""
        if self.test is not None:
            test = np.setdiff1d(self.test, rows)
            self.test = test if len(test) else None
        if len(rows) and self._classes is None:
            every = np.arange(len(self._given)) if self.train is None else self.train
            if len(train := np.setdiff1d(every, rows)) >= max(min_rows, FEWEST_ROWS):
                self.train = train

    def _plain(self, table: Table) -> Table:
        """Without the dates and the free text, which are no categories."""
        if not self._apart:
            return table
        return replace(table, text={k: v for k, v in table.text.items() if k not in self._apart})

    @property
    def identifiers(self) -> list[str]:
        return [each.name for each in self._cleaned.left_out if each.reason == "identifiers"]

    @staticmethod
    def alike(one: Welcome, other: Welcome) -> bool:
        """Whether the same rows make the same dataset under both."""
        return _terms(one) == _terms(other)

    @cached_property
    def hashes(self) -> RowHashes:
        return row_hashes(self._given)

    def _summary(self, welcome: Welcome, name: str | None) -> Summary:
        summary, cleaned = (
            summarize(self._plain(self.table), self.train, welcome, name, self.cover),
            self._cleaned,
        )
        groups = tuple(LeftOut(each, "group") for each in self.table.grouped_by)
        left_out = self._lone + cleaned.left_out + groups
        return replace(
            summary,
            times=self._times,
            free_text=self._free_text,
            left_out=tuple({each.name: each for each in left_out}.values()),
            sentinels=cleaned.sentinels + self.table.sentinels,
            test_rows=0 if self.test is None else len(self.test),
            unlabelled_rows=self._unlabelled,
            hints=hints_of(self._plain(self.table), self._classes, self._when, self._not_read()),
            **outline_guards(self.table, self._when, regression=summary.target_mean is not None),
        )

    def _not_read(self) -> set[int]:
        """The numeric columns that are no readings."""
        times = time_positions(self.table) if self._times else ()
        return {*self._cleaned.counters, *times}

    def labelled(self, transform: Transform) -> tuple[Indices | None, Indices | None]:
        """The training rows, None for all, and the test rows, without those of stray labels."""
        train, test, known = self.train, self.test, transform.labelled(self.table)
        if known is None:
            return train, test
        train = np.flatnonzero(known) if train is None else train[known[train]]
        test = None if test is None or not known[test].any() else test[known[test]]
        return (train, test) if len(train) else (self.train, self.test)

    def with_test_rows(
        self, train: Indices | None, test: Indices | None
    ) -> tuple[Indices | None, Indices]:
        """The training rows and then the test rows, which are fold 0."""
        count = len(self.table if train is None else train)
        if train is None or test is None:
            return train, np.ones(count, np.int8)
        return np.concatenate([train, test]), np.repeat(
            np.array([1, 0], np.int8), [count, len(test)]
        )


def summaries_of(
    datasets: Sequence[Dataset], welcome: Welcome, names: Sequence[str | None]
) -> list[Summary]:
    """What each device of a group reports of its rows. A real agent is a group of one."""
    return [each._summary(welcome, name) for each, name in zip(datasets, names, strict=True)]

"""A group of devices' rows as one stage trains on them. The devices' rows lie end to end."""

import weakref
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np

from fedmocha.core.arrays import Array, Indices, starts_of
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.table import Table, Text
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.weighting import class_weights
from fedmocha.preprocessing.cover import Cover
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Setup
from fedmocha.tables.pieces import joined

_terms = attrgetter("features", "refit", "tunes_on_tests", "folds", "forward", "balanced")


class Selected:
    """Some rows of each device's table, under that device's transform."""

    def __init__(
        self,
        tables: Sequence[Table],
        transforms: Sequence[Transform],
        rows: Sequence[Indices | None],
    ) -> None:
        """None stands for all of a table's rows."""
        pairs = zip(tables, rows, strict=True)
        self.sizes = np.array([len(table if which is None else which) for table, which in pairs])
        self.starts = starts_of(self.sizes)
        self._parts = list(zip(transforms, tables, rows, strict=True))
        self.origins = _origins(tables, rows)
        """As a `Table` of forecasts has them."""
        self._join_numbers: Callable[[], Array] | None = None
        """Of devices that are transformed as one. Only their targets are kept joined."""
        if len(tables) > 1 and len(set(map(id, transforms))) == 1 and _are_plain(tables):
            self._join_numbers = partial(_end_to_end, [each.numbers for each in tables], rows)
            self._parts = [(transforms[0], _with_joined_targets(tables, rows), None)]
        self._batches: tuple[Table, ...] = ()
        """Rows that have been appended to a group of one."""
        self._last_design: Callable[[], Rows | None] = lambda: None
        """The last that was made, for as long as a client holds on to it."""
        self._earlier_design: Rows | None = None
        """Of all rows but the last batch."""

    def plus(self, *batches: Table) -> Self:
        """With these rows after those of its one device."""
        grown = copy(self)
        grown.sizes = self.sizes + sum(map(len, batches))
        grown.starts, grown._batches = starts_of(grown.sizes), self._batches + batches
        grown._earlier_design = self._last_design() if len(batches) == 1 else None
        grown._last_design = lambda: None
        return grown

    def _all_parts(self) -> list[tuple[Transform, Table, Indices | None]]:
        appended = [(self._parts[0][0], joined(self._batches), None)] if self._batches else []
        return self._parts + appended

    def design(self) -> Rows:
        """Only dense rows can be those of more than one device."""
        earlier, self._earlier_design = self._earlier_design, None
        if earlier:
            more = self._parts[0][0].rows(self._batches[-1], None)
            is_sparse = earlier.sparse or more.sparse
            design = stacked_rows([earlier, more]) if is_sparse else earlier.plus(more)
        elif self._join_numbers:
            transform, targets, _ = self._parts[0]
            design = transform.rows(replace(targets, numbers=self._join_numbers()), None)
        else:
            design = stacked_rows(
                [own.rows(table, which) for own, table, which in self._all_parts()]
            )
        self._last_design = weakref.ref(design)
        return design

    def targets(self) -> Array:
        """Outputs × rows."""
        targets = [transform.targets(table, which) for transform, table, which in self._all_parts()]
        return np.concatenate(targets, axis=1)

    def all_labelled(self) -> bool:
        return all(transform.labelled(table) is None for transform, table, _ in self._parts)

    def owners(self) -> Indices:
        """Each row's device."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


def stacked_rows(designs: Sequence[Rows]) -> Rows:
    first, matrices = designs[0], [each.matrix for each in designs]
    if len(designs) == 1:
        return first
    if not any(each.sparse for each in designs):
        return Rows(np.concatenate(matrices))
    from scipy.sparse import csr_array, vstack

    return Rows(vstack(list(map(csr_array, matrices)), format="csr"), first.offset)


def _origins(tables: Sequence[Table], rows: Sequence[Indices | None]) -> Array | None:
    pairs = zip(tables, rows, strict=True)
    parts = [x.origins if i is None else x.origins[i] for x, i in pairs if x.origins is not None]
    return np.concatenate(parts) if parts else None


def _are_plain(tables: Sequence[Table]) -> bool:
    """Whether they have the same numeric columns and no others, and spell their labels alike."""
    layouts = {
        (each.names, each.numbers.shape[1], getattr(each.target, "levels", None)) for each in tables
    }
    return len(layouts) == 1 and not any(each.text or each.sparse for each in tables)


def _end_to_end(arrays: Sequence[Any], rows: Sequence[Indices | None]) -> Any:
    pairs = zip(arrays, rows, strict=True)
    return np.concatenate([each if which is None else each[which] for each, which in pairs])


def _with_joined_targets(tables: Sequence[Table], rows: Sequence[Indices | None]) -> Table:
    """The first table, with the targets of all and none of their numbers."""
    first, targets = tables[0], [each.target for each in tables]
    in_words = isinstance(first.target, Text)
    cells = _end_to_end([each.codes for each in targets] if in_words else targets, rows)
    target = Text(first.target.levels, cells) if in_words else cells
    return replace(first, numbers=np.empty((len(cells), 0)), target=target)


class Examples:
    """The rows that are fitted: each device's training rows and then, in some stages, its tests."""

    def __init__(
        self, setup: Setup, datasets: Sequence[Dataset], transforms: Sequence[Transform]
    ) -> None:
        self.datasets, self.transforms, self._setup = datasets, transforms, setup
        self.schema = transforms[0].schema
        """The first device's. The others' differ only in their scaling."""
        self._train = [each.train for each in datasets]
        self._test = [each.test for each in datasets]
        self._select()
        if not self.fitted.all_labelled():
            labelled = [each.labelled(own) for each, own in zip(datasets, transforms, strict=True)]
            self._train, self._test = ([each[part] for each in labelled] for part in range(2))
            self._select()
        self.starts, self.targets = self.fitted.starts, self.fitted.targets()
        self.class_weights = class_weights(self.targets, self.schema, setup.balanced)
        self.cover = datasets[0].cover
        self._appended_tests: tuple[Table, ...] = ()

    def plus(self, rows: Table, cover: Cover) -> Self:
        """A group of one, with appended rows. Being the newest, they are test rows if any are."""
        grown, tested = copy(self), self.datasets[0].test is not None
        grown.cover = cover
        if tested:
            grown._appended_tests += (rows,)
        if self._setup.has_tests or not tested:
            targets = self.transforms[0].targets(rows, None)
            weights = class_weights(targets, self.schema, self._setup.balanced)
            grown.fitted = self.fitted.plus(rows)
            grown.starts = grown.fitted.starts
            grown.targets = np.concatenate([self.targets, targets], axis=1)
            grown.class_weights = np.concatenate([self.class_weights, weights])
            grown.hashes = np.concatenate([self.hashes, row_hashes(rows)])
            if max(self._setup.held_out) >= 0:
                grown.folds = np.append(self.folds, np.full(len(rows), not tested, np.int8))
        return grown

    @cached_property
    def hashes(self) -> RowHashes:
        """Of the rows of a group of one."""
        hashes, rows = self.datasets[0].hashes, self.rows[0]
        return hashes if rows is None else hashes[rows]

    def _select(self) -> None:
        self.rows = list(self._train)
        """Each device's, in its table; None for all."""
        for device, (train, test) in enumerate(zip(self._train, self._test, strict=True)):
            if self._setup.has_tests and train is not None and test is not None:
                self.rows[device] = np.concatenate([train, test])
        self.fitted = Selected([each.table for each in self.datasets], self.transforms, self.rows)

    def serves(self, setup: Setup, transforms: Sequence[Transform]) -> bool:
        """Whether another stage has just these rows, design matrix and folds."""
        return _terms(self._setup) == _terms(setup) and self.has_schemas_of(transforms)

    def has_schemas_of(self, transforms: Sequence[Transform]) -> bool:
        pairs = zip(self.transforms, transforms, strict=True)
        return all(ours.schema is theirs.schema for ours, theirs in pairs)

    @cached_property
    def folds(self) -> Indices:
        """Each row's. In a refit the test rows are fold 0, and the others fold 1."""
        folds = np.ones(self.starts[-1], np.int8)
        for device, dataset in enumerate(self.datasets):
            start, end = self.starts[device : device + 2]
            if not self._setup.refit:
                targets = self.targets[:, start:end]
                folds[start:end] = dataset.splits.folds(
                    self.rows[device], targets, self._setup.folds, forward=self._setup.forward
                )
            elif (train := self._train[device]) is not None:
                folds[start + len(train) : end] = 0
        return folds

    def trained_on(self, held_out: int) -> np.ndarray:
        """Whether each row is in the trial that leaves this fold out."""
        if held_out < 0:
            return np.ones(self.starts[-1], bool)
        return self.folds > held_out if self._setup.forward else self.folds != held_out

    def tested(self, members: Sequence[int]) -> tuple[list[int], Selected]:
        """The positions of those members that have test rows, and these rows."""
        positions = [i for i, member in enumerate(members) if self._test[member] is not None]
        devices = [members[i] for i in positions]
        selected = Selected(
            [self.datasets[device].table for device in devices],
            [self.transforms[device] for device in devices],
            [self._test[device] for device in devices],
        )
        if positions and self._appended_tests:
            selected = selected.plus(*self._appended_tests)
        return positions, selected

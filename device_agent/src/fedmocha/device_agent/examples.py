"""A group of devices' rows as one stage trains on them. The devices' rows lie end to end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedmocha.core.arrays import Array, Indices, starts_of
from fedmocha.data.table import Table, Text
from fedmocha.device_agent.dataset import Dataset
from fedmocha.device_agent.weighting import class_weights
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Setup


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
        if len(tables) > 1 and len(set(map(id, transforms))) == 1 and _are_plain(tables):
            self._parts = [(transforms[0], _joined(tables, rows), None)]

    def design(self) -> Rows:
        """Only dense rows can be those of more than one device."""
        designs = [transform.rows(table, which) for transform, table, which in self._parts]
        if len(designs) == 1:
            return designs[0]
        return Rows(np.concatenate([each.matrix for each in designs]))

    def targets(self) -> Array:
        """Outputs × rows."""
        targets = [transform.targets(table, which) for transform, table, which in self._parts]
        return np.concatenate(targets, axis=1)

    def all_labelled(self) -> bool:
        return all(transform.labelled(table) is None for transform, table, _ in self._parts)

    def owners(self) -> Indices:
        """Each row's device."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


def _are_plain(tables: Sequence[Table]) -> bool:
    """Whether they have the same numeric columns and no others, and spell their labels alike."""
    layouts = {
        (each.names, each.numbers.shape[1], getattr(each.target, "levels", None)) for each in tables
    }
    return len(layouts) == 1 and not any(each.text or each.sparse for each in tables)


def _joined(tables: Sequence[Table], rows: Sequence[Indices | None]) -> Table:
    pairs = zip(tables, rows, strict=True)
    tables = [table if which is None else table.take(which) for table, which in pairs]
    first, targets = tables[0], [each.target for each in tables]
    target: Text | Array
    if isinstance(first.target, Text):
        target = Text(first.target.levels, np.concatenate([each.codes for each in targets]))
    else:
        target = np.concatenate(targets)
    return replace(first, numbers=np.concatenate([each.numbers for each in tables]), target=target)


class Examples:
    """The rows that are fitted: each device's training rows and then, in a refit, its test rows."""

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

    def _select(self) -> None:
        self.rows = list(self._train)
        """Each device's, in its table; None for all."""
        for device, (train, test) in enumerate(zip(self._train, self._test, strict=True)):
            if self._setup.refit and train is not None and test is not None:
                self.rows[device] = np.concatenate([train, test])
        self.fitted = Selected([each.table for each in self.datasets], self.transforms, self.rows)

    def serves(self, setup: Setup, transforms: Sequence[Transform]) -> bool:
        """Whether another stage has just these rows, design matrix and folds."""
        ours, theirs = (
            (each.features, each.refit, each.folds, each.balanced) for each in (self._setup, setup)
        )
        return ours == theirs and self.has_schemas_of(transforms)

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
                    self.rows[device], targets, self._setup.folds
                )
            elif (train := self._train[device]) is not None:
                folds[start + len(train) : end] = 0
        return folds

    def trained_on(self, held_out: int) -> np.ndarray:
        """Whether each row is in the trial that leaves this fold out."""
        return np.ones(self.starts[-1], bool) if held_out < 0 else self.folds != held_out

    def tested(self, members: Sequence[int]) -> tuple[list[int], Selected]:
        """The positions of those members that have test rows, and these rows."""
        positions = [i for i, member in enumerate(members) if self._test[member] is not None]
        devices = [members[i] for i in positions]
        return positions, Selected(
            [self.datasets[device].table for device in devices],
            [self.transforms[device] for device in devices],
            [self._test[device] for device in devices],
        )

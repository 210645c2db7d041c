"""A device's rows as a job uses them: cleaned, with the test rows set aside."""

from dataclasses import replace

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.cleaning import clean, with_targets, without_lone_cells
from fedmocha.core.outline import Summary, Welcome
from fedmocha.core.summary import class_codes, summarize
from fedmocha.core.table import Table
from fedmocha.core.transform import Transform
from fedmocha.device_agent.splits import Splits


def _terms(welcome: Welcome) -> tuple[object, ...]:
    return welcome.seed, welcome.test_fraction, welcome.split, welcome.target, welcome.positive


class Dataset:
    def __init__(self, table: Table, welcome: Welcome, min_rows: int, name: str) -> None:
        self.seed, self._terms = welcome.seed, _terms(welcome)
        rows, table = len(table), with_targets(table)
        self._unlabelled = table.unlabelled + rows - len(table)
        # One label against the rest may be asked of any target, a quantity included.
        classes = class_codes(table, welcome.target if welcome.positive is None else "auto")
        self._cleaned = clean(table, classes)
        self.splits = Splits(self._cleaned, classes, welcome.split, welcome.seed, name)
        self._train, self._test = self.splits.hold_out(welcome.test_fraction, min_rows)
        self.table, self._lone = without_lone_cells(self._cleaned.table, self._train)

    def answers_to(self, welcome: Welcome) -> bool:
        return self._terms == _terms(welcome)

    def summary(self, welcome: Welcome, name: str | None) -> Summary:
        summary, cleaned = summarize(self.table, self._train, welcome, name), self._cleaned
        if not (cleaned.left_out or cleaned.sentinels or self._lone or self._unlabelled):
            return summary
        return replace(
            summary,
            left_out=tuple({each.name: each for each in self._lone + cleaned.left_out}.values()),
            sentinels=cleaned.sentinels,
            unlabelled_rows=self._unlabelled,
        )

    def labelled(self, transform: Transform) -> tuple[Indices | None, Indices | None]:
        """The training rows, None for all, and the test rows, without those of stray labels."""
        train, test, known = self._train, self._test, transform.labelled(self.table)
        if known is None:
            return train, test
        train = np.flatnonzero(known) if train is None else train[known[train]]
        test = None if test is None or not known[test].any() else test[known[test]]
        return (train, test) if len(train) else (self._train, self._test)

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

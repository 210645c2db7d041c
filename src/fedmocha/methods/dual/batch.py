"""Many devices' answers at once, where one process holds them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from fedmocha.core.arrays import Array, Indices, joined
from fedmocha.core.threads import cores, side_by_side
from fedmocha.device_agent.client import Client, Turn, time_for_work
from fedmocha.device_agent.solver.batch import BatchSolver
from fedmocha.methods.dual.client import DualClient, State
from fedmocha.protocol.messages import FitResult

_FEWEST_DEVICES = 4
_MOST_KEPT = 4
_CELLS_FOR_THREADS = 2**15  # Of a device's rows. With fewer, threads only wait for each other.
_libraries = cache(ThreadpoolController)
_MOST_CELLS = 2**20  # Of one batch's rows and problems, which are copied.


class Batches:
    """Keeps a few batches from one wave to the next, which is mostly of the same devices."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Client, ...], BatchWork] = {}

    def answer_all(self, turns: Sequence[Turn]) -> list[FitResult]:
        """As each device would by itself. FitRequests are taken to fit, as a simulator's own do."""
        results: dict[int, FitResult] = {}
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for i, turn in enumerate(turns):
            alike[BatchWork.kind(turn)].append(i)
        kept, self._kept = self._kept, {}
        for kind, group in alike.items():
            if kind is None or len(group) < _FEWEST_DEVICES:
                results.update(zip(group, _one_by_one([turns[i] for i in group]), strict=True))
                continue
            for portion in BatchWork.portions(turns, group):
                own = [turns[i] for i in portion]
                works = tuple(turn.work for turn in own)
                batch = kept.pop(works, None) or BatchWork(works)
                results.update(zip(portion, batch.results(own), strict=True))
                if len(self._kept) < _MOST_KEPT:
                    self._kept[works] = batch
        return [results[i] for i in range(len(turns))]


def _one_by_one(turns: list[Turn]) -> list[FitResult]:
    work = turns[0].work
    cells = work.transform.size * sum(len(turn.work.dataset.table) for turn in turns) / len(turns)
    if cells < _CELLS_FOR_THREADS or work.transform.narrows or len(turns) < cores():
        return [turn.take() for turn in turns]
    with _libraries().limit(limits=1):
        return side_by_side(Turn.take, turns)


def _stack(parts: list[Any], problems: int) -> Any:
    """With the devices on the second axis."""
    if not parts[0].size:
        return parts[0]
    whole = joined(parts).reshape(len(parts), problems, -1).swapaxes(0, 1)
    return np.ascontiguousarray(whole)


def _apart(stacked: Any) -> Any:
    return np.ascontiguousarray(stacked.swapaxes(0, 1)) if stacked.size else repeat(stacked)


class BatchWork(DualClient):
    """Several devices' work on their orders: it joins their arrays, solves, and parts them."""

    __slots__ = ("_owners", "_works")
    _solver: BatchSolver

    def __init__(self, works: Sequence[Any]) -> None:
        first, self._works = works[0], works
        self.setup, self._everything, self._fold = first.setup, first._everything, None
        self._solver = BatchSolver([each._solver for each in works])
        if first._validates:
            self._targets = np.concatenate([each._targets for each in works], axis=1)
            self._fold = np.concatenate([each._fold for each in works])
            self._by_class = np.concatenate([each._by_class for each in works])
            self._owners = np.repeat(np.arange(len(works)), np.diff(self._solver.starts))

    @staticmethod
    def kind(turn: Turn) -> object:
        """Equal for turns that can be taken together; None for one that goes alone."""
        work, request = turn.work, turn.request
        if type(work) is not DualClient or work._support or not BatchSolver.suits(work._solver):
            return None
        base = work.states.get(request.base)
        if base is None and request.base:
            return None
        sizes = request.w.size, request.consensus.size, base.centre.size if base else 0
        return request.stage, request.problems, request.bits, sizes

    @staticmethod
    def portions(turns: Sequence[Any], group: list[int]) -> Iterator[list[int]]:
        first = turns[group[0]].work
        rows = np.cumsum([len(turns[i].work._by_class) for i in group])
        portion = rows * (first._size + 4 * len(first._everything)) // _MOST_CELLS
        edges = [0, *(np.flatnonzero(np.diff(portion)) + 1).tolist(), len(group)]
        return (group[start:end] for start, end in pairwise(edges))

    def results(self, turns: Sequence[Turn]) -> Iterator[FitResult]:
        works, every = self._works, len(self._everything)
        _, requests, _, meters, seeds = zip(*turns, strict=True)
        self._solver.take_up(meters, seeds)
        for turn, request in zip(turns, requests, strict=True):
            turn.meter.limit(time_for_work(request.deadline, request.round_trip))
        bases = [work._base(request) for work, request in zip(works, requests, strict=True)]
        alpha, v, centre = map(list, zip(*bases, strict=True))
        count = len(requests[0].problems)
        request = replace(
            requests[0],
            w=_stack([each.w for each in requests], count),
            consensus=_stack([each.consensus for each in requests], count),
            sigma_prime=_stack([each.sigma_prime for each in requests], count)[..., 0],
            metric=_stack([each.metric for each in requests], count)[..., 0],
            gap_tolerance=_stack([each.gap_tolerance for each in requests], count)[..., 0],
        )
        base = State(np.concatenate(alpha, axis=1), _stack(v, every), _stack(centre, every))
        reached, all_told = self._solve(request, base, 0, turns[0].meter, 0)
        spans = pairwise(self._solver.starts.tolist())
        states = zip(spans, _apart(reached.v), _apart(reached.centre), strict=False)
        for turn, work, ((start, end), own, aim) in zip(turns, works, states, strict=True):
            work._remember(
                turn.request.base, turn.state, State(reached.alpha[:, start:end], own, aim)
            )
        return map(
            FitResult,
            (each.id for each in requests),
            (each.state for each in turns),
            repeat(False),
            *map(_apart, (all_told.delta_v, all_told.dual, all_told.loss)),
            *map(_apart, (all_told.passes, all_told.theta)),
            self._solver.solved,
            (each.meter.elapsed() for each in turns),
            *map(_apart, (all_told.consensus_loss, all_told.validation)),
            repeat(None),
            repeat(None),
            _apart(all_told.residual),
        )

    def _held_out(self, scores: Array, rows: Indices) -> Array:
        owners, sizes = self._owners[rows], np.diff(self._solver.starts)
        return np.bincount(owners, self._weighed(scores, rows, owners), len(sizes)) / sizes

"""The live score: the models' error on rows that arrive, before any training on them."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Self

from fedmocha.protocol.messages import ErrorSums

_BLOCK_ROWS, _RECENT_ROWS = 25, 50
_POINT_SECONDS, _MOST_POINTS = 5.0, 240


def error_of(tally: ErrorSums, *, classes: bool) -> float:
    """The share wrong, or the RMSE."""
    return tally.mean if classes else math.sqrt(max(tally.mean, 0.0))


@dataclass(slots=True)
class LiveScore:
    """One device's latest rows, in blocks, oldest first."""

    blocks: list[ErrorSums] = field(default_factory=list)

    def add(self, tally: ErrorSums) -> None:
        if self.blocks and self.blocks[-1].rows < _BLOCK_ROWS:
            tally += self.blocks.pop()
        self.blocks.append(tally)
        self._trim()

    def _trim(self) -> None:
        while sum(each.rows for each in self.blocks[1:]) >= _RECENT_ROWS:
            del self.blocks[0]

    @property
    def recent(self) -> ErrorSums:
        return sum(self.blocks, ErrorSums())

    def to_json(self) -> list[Any]:
        return list(map(astuple, self.blocks))

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        score = cls([ErrorSums(*each) for each in values])
        score._trim()
        return score


class Period(NamedTuple):
    time: float
    """When it began, in seconds since 1970."""
    tally: ErrorSums


class LiveCurve:
    """The whole fleet's score over its life, in bounded space: the older, the coarser."""

    def __init__(self, saved: Any = ()) -> None:
        self.points = [Period(time, ErrorSums(*tally)) for time, *tally in saved]

    def add(self, time: float, tally: ErrorSums) -> None:
        points = self.points
        young = points and time - points[-1].time < _POINT_SECONDS
        if points and (young or points[-1].tally.rows < _BLOCK_ROWS):
            points[-1] = Period(points[-1].time, points[-1].tally + tally)
            return
        points.append(Period(time, tally))
        if len(points) > _MOST_POINTS:
            # The pair that spans the least time for its age becomes one.
            spans = [
                (after.time - before.time) / max(time - before.time, _POINT_SECONDS)
                for before, after in zip(points, points[2:], strict=False)
            ]
            i = spans.index(min(spans))
            points[i : i + 2] = [Period(points[i].time, points[i].tally + points[i + 1].tally)]


def plain_points(points: Iterable[Period]) -> list[Any]:
    """As JSON holds them, and `LiveCurve` takes them."""
    return [(each.time, *astuple(each.tally)) for each in points]

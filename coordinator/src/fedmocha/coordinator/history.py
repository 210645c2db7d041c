"""A run's rounds in bounded space: the latest in full, and the whole run ever more thinly."""

import base64
import math
import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, Self

from fedmocha.core.errors import InputError

FORMAT_VERSION = 1
MAX_CURVE_POINTS = 512
MAX_RECENT_ROUNDS = 120
MIN_RECENT_ROUNDS = 8
MAX_OUTCOME_BYTES = 2**20  # A large fleet keeps fewer rounds, so that checkpoints stay small.


class Outcome(IntEnum):
    ABSENT = 0  # Not part of the fleet in this round.
    REPLIED = 1
    PARTIAL = 2  # Its time was up before its subproblem was solved.
    LATE = 3  # It answered an earlier round's request.
    MISSING = 4


@dataclass(frozen=True, slots=True)
class RoundRecord:
    round: int
    seconds: float
    """Of training so far."""
    activity: str
    """`training` for the job's own fit; else `tuning`, `tuning local`, `fitting global`, ..."""
    primal: float | None
    dual: float | None
    gap: float | None
    deadline: float
    sigma_prime: float
    replied: int
    enrolled: int
    outcomes: bytes
    """An `Outcome` for each `Member.number`."""


_COLUMNS = [each.name for each in fields(RoundRecord) if each.name != "outcomes"]


class History:
    def __init__(self) -> None:
        self.recent: deque[RoundRecord] = deque()
        """The latest rounds, oldest first, with each device's outcome."""
        self._thinned: list[RoundRecord] = []
        self._stride = 1
        self._added = 0

    def add(self, record: RoundRecord) -> None:
        self.recent.append(record)
        room = MAX_OUTCOME_BYTES // max(len(record.outcomes), 1)
        while len(self.recent) > max(MIN_RECENT_ROUNDS, min(MAX_RECENT_ROUNDS, room)):
            self.recent.popleft()
        if self._added % self._stride == 0:
            self._thinned.append(replace(record, outcomes=b""))
            if len(self._thinned) > MAX_CURVE_POINTS:
                del self._thinned[1::2]
                self._stride *= 2
        self._added += 1

    def curve(self) -> list[RoundRecord]:
        """Evenly spaced rounds from the first on, and then every recent one."""
        older = [each for each in self._thinned if each.round < self.recent[0].round]
        return older + list(self.recent)

    def forget(self, number: int) -> None:
        """Erase what one device did."""
        for index, record in enumerate(list(self.recent)):
            if number < len(record.outcomes):
                outcomes = bytearray(record.outcomes)
                outcomes[number] = Outcome.ABSENT
                self.recent[index] = replace(record, outcomes=bytes(outcomes))

    def to_json(self) -> dict[str, Any]:
        outcomes = zlib.compress(b"".join(each.outcomes for each in self.recent), level=1)
        return {
            "version": FORMAT_VERSION,
            "added": self._added,
            "stride": self._stride,
            "thinned": _to_columns(self._thinned),
            "recent": _to_columns(list(self.recent)),
            "outcome_counts": [len(each.outcomes) for each in self.recent],
            "outcomes": base64.b64encode(outcomes).decode(),
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        if values["version"] != FORMAT_VERSION:
            raise InputError(
                f"the history has format version {values['version']}, and this fedmocha reads "
                f"version {FORMAT_VERSION}: upgrade fedmocha"
            )
        history = cls()
        history._added, history._stride = values["added"], values["stride"]
        history._thinned = _from_columns(values["thinned"])
        outcomes, start = zlib.decompress(base64.b64decode(values["outcomes"])), 0
        recent = _from_columns(values["recent"])
        for record, count in zip(recent, values["outcome_counts"], strict=True):
            history.recent.append(replace(record, outcomes=outcomes[start : start + count]))
            start += count
        return history


def _to_columns(records: list[RoundRecord]) -> dict[str, list[Any]]:
    columns = {name: [getattr(each, name) for each in records] for name in _COLUMNS}
    # A round that waits for everyone has an infinite deadline, which JSON cannot hold.
    columns["deadline"] = [None if math.isinf(each) else each for each in columns["deadline"]]
    return columns


def _from_columns(columns: Mapping[str, list[Any]]) -> list[RoundRecord]:
    deadlines = [math.inf if each is None else each for each in columns["deadline"]]
    columns = {**columns, "deadline": deadlines}
    rows = zip(*(columns[name] for name in _COLUMNS), strict=True)
    return [RoundRecord(**dict(zip(_COLUMNS, row, strict=True)), outcomes=b"") for row in rows]

"""The dual variables that a group's devices hold: the state that the coordinator last named, and
those that their own results led to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, rows_of, starts_of
from fedmocha.protocol.stack import positions_by_key

_STATES_KEPT = 4


class State(NamedTuple):
    """Of some members of a group, which were solved together."""

    members: Indices
    alpha: Array
    """Problems × the members' rows."""
    v: Array
    """Problems × members × weights, as the coordinator adds it up from quantised updates. The next
    update makes up the difference."""
    centre: Array
    """Likewise, from the requests' changes; empty while it is zero."""


class States:
    def __init__(self, sizes: Indices) -> None:
        """`sizes` has each member's columns of α."""
        self._sizes = sizes
        self.held: list[dict[int, State]] = [{}] * len(sizes)
        """Each member's by name, oldest first. Members that have fared alike share one dictionary,
        so none is ever changed."""

    def latest(self, member: int) -> State | None:
        return next(reversed(self.held[member].values()), None)

    def remember(self, bases: Sequence[int], name: int, state: State) -> None:
        """The state's members have reached it from these bases."""
        members, successors = state.members.tolist(), {}
        # The dictionaries stay alive meanwhile, or a new one could get the id of an old.
        before = [self.held[member] for member in members]
        for member, held, base in zip(members, before, bases, strict=True):
            if (key := (id(held), base)) not in successors:
                successors[key] = _still_needed(held, base) | {name: state}
            self.held[member] = successors[key]

    def gather(self, members: Indices, sources: Sequence[State]) -> State:
        """One state of these members, in this order, each taken from its own source."""
        parts = positions_by_key(map(id, sources)).values()
        first = sources[0]
        if len(parts) == 1 and np.array_equal(first.members, members):
            return first
        starts = starts_of(self._sizes[members])
        alpha = np.empty((len(first.alpha), starts[-1]))
        v = np.empty((len(first.v), len(members), first.v.shape[2]))
        centred = any(sources[part[0]].centre.size for part in parts)
        centre = np.zeros(v.shape if centred else 0)
        for positions in map(np.array, parts):
            source, place = sources[positions[0]], np.empty(len(self._sizes), np.intp)
            place[source.members] = np.arange(len(source.members))
            places = place[members[positions]]
            own_rows = rows_of(starts_of(self._sizes[source.members]), places)
            alpha[:, rows_of(starts, positions)] = source.alpha[:, own_rows]
            v[:, positions] = source.v[:, places]
            if source.centre.size:
                centre[:, positions] = source.centre[:, places]
        return State(members, alpha, v, centre)


def _still_needed(held: dict[int, State], base: int) -> dict[int, State]:
    if base in held and next(iter(held)) != base:
        # The coordinator has taken this one, so it will name none of its rivals.
        return {base: held[base]}
    # The oldest result is the likeliest to arrive late, so it stays.
    dropped = list(held)[2] if len(held) >= _STATES_KEPT else None
    return {name: state for name, state in held.items() if name != dropped}

"""How many rows a device holds, and how many of them it keeps a copy of."""

import logging
import math
from collections.abc import Callable

from fedmocha.data.sizes import row_bytes, rows_in
from fedmocha.data.table import Table
from fedmocha.device_agent.files.parts import Parts
from fedmocha.tables.alignment import aligned

KEPT_BYTES = 128 * 2**20
# The oldest rows go a tenth at a time, since the rest must then be prepared again.
_AFTER_A_DROP = 0.9
_PIECES_TO_THE_ROOM, _FEWEST_PIECE_CELLS = 48, 2**15
_log = logging.getLogger(__name__)


class Bounds:
    def __init__(self, max_rows: int | None, room: float, *, private: bool) -> None:
        """`room` is the memory for the rows and for training on them, in bytes."""
        self.max_rows, self.room, self._private = max_rows, room, private
        self.spare: Callable[[Table], int] = lambda _: 0
        """How many of these oldest rows a private device can do without."""
        self._refused_at = 0
        """How many rows were stored when it could last spare too few."""
        self._said: set[str] = set()

    @property
    def piece_cells(self) -> float:
        """So many are read at a time."""
        return max(self.room / _PIECES_TO_THE_ROOM / 8, _FEWEST_PIECE_CELLS)

    def rows_to_store(self, like: Table) -> int:
        return 2**62 if self._private else min(self._most(row_bytes(like)), self.max_rows or 2**62)

    def rows_to_hold(self, like: Table) -> int:
        """When a table is made, which leaves it room to grow."""
        return 2**62 if self._private else int(_AFTER_A_DROP * rows_in(self.room, row_bytes(like)))

    def holds_all(self, rows: int, like: Table) -> bool:
        return self._private or rows <= min(self.rows_to_hold(like), self.max_rows or rows)

    def enforce(self, parts: Parts) -> None:
        batches = parts.store.batches
        if not (stored := sum(map(len, batches))):
            return
        size = sum(each.size for each in batches) / stored
        most, wanted = self._most(size), self.max_rows or math.inf
        if stored <= min(most, wanted / _AFTER_A_DROP):
            return
        left = int(wanted if wanted <= most else _AFTER_A_DROP * most)
        if self._private:
            self._drop_spent(parts, stored, stored - left)
            return
        parts.drop_oldest(stored - left)
        if wanted > most == rows_in(self.room, size):
            self.tell_of_drop(left)
        elif wanted > most:
            self._say_once(
                "a rotation will leave the device only its newest %s rows or so", f"{left:,}"
            )

    def left_of_added(self, rows: int, bytes_a_row: float) -> int | None:
        """How many of the rows given to `add` are to stay, unless all may."""
        if rows <= (most := rows_in(self.room, bytes_a_row)):
            return None
        if self._private:
            self._say_once("a private device drops no added row, so it may outgrow `max_memory=`")
            return None
        self.tell_of_drop(left := int(_AFTER_A_DROP * most))
        return left

    def tell_of_drop(self, left: int) -> None:
        self._say_once(
            "dropping the oldest rows, since `max_memory=` leaves room for about %s", f"{left:,}"
        )

    def _most(self, bytes_a_row: float) -> int:
        in_memory = rows_in(self.room, bytes_a_row)
        return in_memory if self.max_rows else min(in_memory, int(KEPT_BYTES / bytes_a_row))

    def _drop_spent(self, parts: Parts, stored: int, excess: int) -> None:
        """No row may push out one that the fleet is still to learn from. Nor is a row dropped that
        is still in its file, from where it would come back."""
        if _AFTER_A_DROP * stored < self._refused_at:
            return
        live, oldest, rows = {each.id for each in parts if each.live}, [], 0
        for batch in parts.store.batches:
            if batch.part in live or rows >= excess:
                break
            oldest.append(batch)
            rows += len(batch)
        spare = self.spare(aligned(parts.tables(oldest)).take(slice(excess))) if oldest else 0
        if spare:
            parts.drop_oldest(spare)
            self._say_once("dropping the oldest rotated rows, which have been spent")
        self._refused_at = stored - spare if spare < excess else 0
        if 2 * spare < excess:
            self._say_once(
                "only rotated rows that have been spent are dropped, so a private device may "
                "outgrow `max_memory=` and the bound on kept rows: rotate its file, and have the "
                "fleet retrain"
            )

    def _say_once(self, line: str, *figures: str) -> None:
        if line not in self._said:
            self._said.add(line)
            _log.warning(line, *figures)

"""The rows that a program adds, held to what fits the device's memory."""

from fedmocha.api.added import AddedRows
from fedmocha.data.sizes import row_bytes
from fedmocha.data.table import Table
from fedmocha.device_agent.files.bounds import Bounds
from fedmocha.tables.pieces import Appended


class BoundedRows:
    def __init__(self, added: AddedRows, bounds: Bounds) -> None:
        self._added, self._bounds = added, bounds
        self._bytes_a_row, self._measured = 0.0, 0
        """As of the largest batch, and its length."""

    def read(self) -> Table | None:
        rows = self._added.read()
        if rows is not None and (left := self._to_be_left(rows)):
            return self._newest(left)
        return rows

    def poll(self) -> Table | Appended | None:
        rows = self._added.poll()
        if rows is not None and (left := self._to_be_left(rows)):
            return self._newest(left)
        return rows

    def _to_be_left(self, rows: Table | Appended) -> int | None:
        latest = rows if isinstance(rows, Table) else rows.rows
        if isinstance(rows, Table) or len(latest) > self._measured:
            self._bytes_a_row, self._measured = row_bytes(latest), len(latest)
        return self._bounds.left_of_added(len(rows), self._bytes_a_row)

    def _newest(self, count: int) -> Table | None:
        """The limit is lifted again, so that rows can be appended until it is next reached."""
        given, self._added.max_rows = self._added.max_rows, count
        try:
            return self._added.read()
        finally:
            self._added.max_rows = given

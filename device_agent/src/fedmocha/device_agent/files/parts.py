"""A device's rows by the part that they belong to, so that none is lost or counted twice.

A part is what one file held between two rotations. While its file is there, the file is the truth.
Afterwards its rows are kept, unless it turns out that the next part corrects them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.figures import count
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import quote
from fedmocha.data.row_hashes import NO_HASHES, RowHashes, row_hashes
from fedmocha.data.sizes import row_bytes
from fedmocha.data.table import Table
from fedmocha.storage.kept_rows import Batch, KeptRows
from fedmocha.tables.alignment import aligned, column_keys, form_of, with_named_groups
from fedmocha.tables.kinship import Comparison
from fedmocha.tables.pieces import compact
from fedmocha.tables.readings import START_ROWS, Reading
from fedmocha.tables.shaping import empty_cells

_BATCH_BYTES = 2**19
_SMALL_BATCHES = 64  # So many are made one.
_FALSE_ALARMS = 3
_CUT_SHARE = 0.1  # Of a part's stored rows, so many may be cut from its end with no waiting.
ROWS_TO_A_KIND = 50  # Fewer cannot show that a column of numbers has become one of words.
_SHARED = "it still has some of its rows"
_SAVED = (
    "id",
    "name",
    "turn",
    "count",
    "start",
    "modified",
    "open_line",
    "follows",
    "form",
    "live",
)
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Part:
    id: int
    name: str
    """Of its file."""
    turn: int
    """Of the parts of one name, the latest has the highest."""
    count: int = 0
    """Of all its rows, of which only the newest may be stored."""
    start: list[int] = field(default_factory=list)
    """The hashes of its first few."""
    modified: int = 0
    open_line: int = 0
    """The checksum of a last line that counts though it has no end."""
    follows: int = 0
    """The part that was taken to be rotated away when this one began."""
    form: str = ""
    live: bool = False
    """Its file is there, and has these rows."""
    columns: frozenset[str] = frozenset()
    compared_at: int = 0
    false_alarms: int = 0


class Parts:
    def __init__(self, store: KeptRows) -> None:
        self.store = store
        saved = [Part(**each) for name, each in store.facts.items() if name.startswith("part ")]
        self._parts = {part.id: part for part in saved}
        self._turn = max((each.turn for each in saved), default=0)
        self.added: list[Table] = []
        """The rows that have come since somebody last took them."""
        self.changed = False
        """More has happened since then."""

    def __iter__(self) -> Iterator[Part]:
        return iter(list(self._parts.values()))

    def facts(self) -> dict[str, Any]:
        return {f"part {each.id}": {k: getattr(each, k) for k in _SAVED} for each in self}

    def latest(self, name: str) -> Part | None:
        return max(self._named(name), key=lambda each: each.turn, default=None)

    def _named(self, name: str) -> list[Part]:
        return [each for each in self._parts.values() if each.name == name]

    def has_kept(self, name: str) -> bool:
        return not all(each.live for each in self._named(name))

    def batches(self, part: Part) -> list[Batch]:
        return [each for each in self.store.batches if each.part == part.id]

    def is_whole(self, part: Part) -> bool:
        return sum(map(len, self.batches(part))) >= part.count

    def rotated(self) -> list[Table]:
        """The rows that no file has any more."""
        kept = [each for each in self.store.batches if not self._parts[each.part].live]
        return [aligned(self.tables(kept))] if kept else []

    def tables(self, batches: Iterable[Batch]) -> list[Table]:
        return [rows for each in batches if (rows := self.store.rows(each)) is not None]

    # What a file has now

    def append(self, part: Part, rows: Table) -> None:
        hashes = row_hashes(rows)
        if len(part.start) == part.count:
            part.start = [*part.start, *hashes[:START_ROWS].tolist()][:START_ROWS]
        part.count += len(rows)
        self._store(part, [rows])
        self.added.append(rows)
        self._merge(part)
        alarm = part.false_alarms < _FALSE_ALARMS and bool(self._holders(hashes))
        if alarm or self._is_due(part):
            part.false_alarms = 0 if self._compare(part) else part.false_alarms + alarm

    def is_cut_short(self, part: Part, reading: Reading) -> bool:
        """Whether its file starts as it did, and now ends well before the stored rows do."""
        stored = self._hashes(part)
        if reading.count >= part.count - _CUT_SHARE * len(stored) or not _same_start(part, reading):
            return False
        return not any(np.isin(stored[-1:], row_hashes(each)).any() for each in reading.pieces)

    def resume(self, name: str, reading: Reading, *, live: bool) -> Part | None:
        """Take in the file if it only goes on from a part, which may have had another name."""
        own = self.latest(name)
        others = [each for each in self if not each.live and each is not own]
        hashes = np.concatenate([row_hashes(each) for each in reading.pieces])
        for part in [own, *others] if own and not own.live else others:
            # A part of a few rows may be the start of another file by chance.
            same_file = part is own if live else part.name == name
            sure = same_file or part.count >= FEWEST_ROWS or part.count == reading.count
            if not (sure and self._lines_up(part, reading, hashes)):
                continue
            if live and reading.count < part.count:
                continue
            if live:
                self.changed |= not part.live and not self.is_whole(part)
                self._bind(part, name, reading)
            if reading.count - part.count > len(hashes):
                self._replace(part, reading)
            elif (new := reading.count - part.count) > 0:
                for rows in _last(reading.pieces, new):
                    self.append(part, rows)
            if live and not part.compared_at:
                self._compare(part)
            return part
        return None

    def revise(
        self, name: str, reading: Reading, *, live: bool, surely: bool = False
    ) -> Part | None:
        """Take in the file if it `surely` is the same, has any of its rows, or corrects them."""
        if (part := self.latest(name)) is None or part.form != form_of(reading.pieces[0]):
            return None
        why, old = _SHARED if surely or _start_alike(part, reading) else "", []
        if not why and (old := self.tables(self.batches(part))):
            why = _kinship(aligned(old), aligned(reading.pieces))
        if not why:
            if old and reading.count < ROWS_TO_A_KIND:
                _check_kinds(old[-1], reading.pieces[0])
            return None
        _log.info("%s was corrected, since %s: its rows replace the earlier", name, why)
        if live:
            self._bind(part, name, reading)
        self._replace(part, reading)
        self._compare(part)
        return part

    def begin(self, name: str, reading: Reading, *, live: bool) -> Part:
        """Take in a file that has none of its earlier rows."""
        form, earlier = form_of(reading.pieces[0]), self.latest(name)
        for other in [each for each in self if each.form != form]:
            if other.live:
                raise InputError(f"{name} has {form}, and {other.name} has {other.form}")
            _log.warning("%s has %s, so the earlier rows, with %s, go", name, form, other.form)
            self.remove(other)
        self._turn += 1
        part = Part(self._turn, name, self._turn, reading.count, reading.start.tolist(), form=form)
        self._parts[part.id] = part
        if earlier and earlier.id in self._parts:
            part.follows = earlier.id
            kept = count(len(self._hashes(earlier)), "earlier row")
            _log.info("%s was rotated: keeping %s", name, kept)
        if live:
            self._bind(part, name, reading)
        self._store(part, reading.pieces)
        self.added += reading.pieces
        self.changed |= not self.is_whole(part) or bool(earlier and not self.is_whole(earlier))
        self._compare(part)
        return part

    def release(self, part: Part) -> None:
        """Its file has gone, perhaps after it was copied to another."""
        part.live, hashes = False, self._hashes(part)
        for other in self._holders(hashes, live=True):
            self._undouble(part, other)

    def _bind(self, part: Part, name: str, reading: Reading) -> None:
        if self.latest(name) is not part:
            self._turn += 1
            part.name, part.turn = name, self._turn
        part.live, part.columns = True, frozenset().union(*map(column_keys, reading.pieces))

    def _lines_up(self, part: Part, reading: Reading, hashes: RowHashes) -> bool:
        """Whether the rows that are known of both are the same, place by place."""
        if not _same_start(part, reading):
            return False
        own = self._hashes(part)
        first, other_first = part.count - len(own), reading.count - len(hashes)
        start = max(first, other_first)
        end = max(start, min(part.count, reading.count))
        return np.array_equal(
            own[start - first : end - first], hashes[start - other_first : end - other_first]
        )

    # No row twice

    def _is_due(self, part: Part) -> bool:
        """Once it has grown by a tenth, or has become as long as the one before. Beside a long one,
        its first rows must double."""
        earlier, then = self._parts.get(part.follows), part.compared_at
        before = earlier.count if earlier else 0
        step = max(then / 10, min(then, before / 100))
        return part.count >= then + step or then < before <= part.count

    def _compare(self, part: Part) -> bool:
        """Take from the kept rows those that this part has or corrects, and say if there were any.
        The first few lines of a slow rewrite may have passed for a rotation."""
        part.compared_at, before = part.count, sum(map(len, self.store.batches))
        earlier = self._parts.get(part.follows)
        if earlier and not earlier.live:
            old, new = (self.tables(self.batches(each)) for each in (earlier, part))
            if old and new and (why := _kinship(aligned(old), aligned(new))):
                _log.info("%s was not rotated but corrected, since %s", part.name, why)
                part.follows = earlier.follows
                self.remove(earlier)
        for other in self._holders(self._hashes(part)):
            if other is not part and other is not earlier:
                self._undouble(other, part)
        return sum(map(len, self.store.batches)) < before

    def _undouble(self, kept: Part, other: Part) -> None:
        old, new = (self.tables(self.batches(each)) for each in (kept, other))
        if not (old and new):
            return
        rows = aligned(old)
        if (comparison := Comparison(rows, aligned(new))).shares_rows():
            rest = rows.take(np.flatnonzero(~comparison.repeated()))
            self._rewrite(kept, self.batches(kept), [rest])
            kept.count, kept.start = len(rest), row_hashes(rest.take(slice(START_ROWS))).tolist()
            if not len(rest):
                self.remove(kept)

    def _holders(self, hashes: RowHashes, *, live: bool = False) -> list[Part]:
        """The kept parts, or the live ones, that have any of these rows."""
        batches = [each for each in self.store.batches if self._parts[each.part].live == live]
        if not (batches and len(hashes)):
            return []
        found = np.flatnonzero(np.isin(np.concatenate([each.hashes for each in batches]), hashes))
        at = np.unique(np.cumsum(list(map(len, batches))).searchsorted(found, "right"))
        return [self._parts[id] for id in dict.fromkeys(batches[i].part for i in at)]

    def _hashes(self, part: Part) -> RowHashes:
        return np.concatenate([NO_HASHES, *(each.hashes for each in self.batches(part))])

    # The store

    def remove(self, part: Part) -> None:
        self._rewrite(part, self.batches(part), [])
        del self._parts[part.id]

    def drop_oldest(self, rows: int) -> None:
        """From the store. Those of a live part are still in its file."""
        whole = []
        for batch in list(self.store.batches):
            if rows >= len(batch):
                whole.append(batch)
            elif rows > 0:
                rest = [each.take(slice(rows, None)) for each in self.tables([batch])]
                self._rewrite(self._parts[batch.part], [batch], rest)
            rows -= len(batch)
        self.store.remove(whole)
        stored = {each.part for each in self.store.batches}
        self._parts = {id: each for id, each in self._parts.items() if each.live or id in stored}
        self.changed = True

    def reshape(self, change: Callable[[Table], Table]) -> None:
        """A part whose rows cannot be changed so is removed."""
        for part in self:
            try:
                tables = [change(each) for each in self.tables(self.batches(part))]
            except InputError as error:
                _log.warning("the rows kept of %s go: %s", part.name, error)
                self.remove(part)
            else:
                self._rewrite(part, self.batches(part), tables)
                if tables and self.is_whole(part):
                    part.start = self._hashes(part)[:START_ROWS].tolist()

    def _replace(self, part: Part, reading: Reading) -> None:
        """Batches at its start that are as they were are not written again."""
        hashes = np.concatenate([row_hashes(each) for each in reading.pieces])
        batches, same = self.batches(part), 0
        while len(batches) > 1 and np.array_equal(
            batches[0].hashes, hashes[same : same + len(batches[0])]
        ):
            same += len(batches.pop(0))
        self._rewrite(part, batches, _last(reading.pieces, len(hashes) - same))
        part.count, part.start = reading.count, reading.start.tolist()

    def _rewrite(self, part: Part, batches: Sequence[Batch], rows: Sequence[Table]) -> None:
        self.store.remove(batches)
        self._store(part, rows, batches[0].place if batches else None)
        self.changed = True

    def _store(self, part: Part, pieces: Sequence[Table], place: int | None = None) -> None:
        for piece in map(with_named_groups, pieces):
            step = max(int(_BATCH_BYTES / row_bytes(piece)), 1)
            for start in range(0, len(piece), step):
                rows = compact(piece.take(slice(start, start + step)))
                self.store.add(part.id, replace(rows, unlabelled=0) if start else rows, place)

    def _merge(self, part: Part) -> None:
        last = self.batches(part)[-_SMALL_BATCHES:]
        while last and (
            sum(each.size for each in last) > _BATCH_BYTES or 2 * len(last[0]) > sum(map(len, last))
        ):
            last.pop(0)
        if 2 * len(last) > _SMALL_BATCHES:
            tables = self.tables(last)
            for batch, rows in zip(last, tables, strict=True):
                batch.rows = rows  # A table that has yet to be read whole may rest on them.
            self.store.remove(last, scrub=False)
            self._store(part, [aligned(tables)], last[0].place)


def _kinship(old: Table, new: Table) -> str:
    """Why the new rows take the place of the old, if they do."""
    comparison = Comparison(old, new)
    return _SHARED if comparison.shares_rows() else comparison.correction()


def _same_start(part: Part, reading: Reading) -> bool:
    both = min(len(part.start), len(reading.start))
    return bool(part.start[:both] == reading.start[:both].tolist())


def _start_alike(part: Part, reading: Reading) -> bool:
    """And in so many different rows that this is no accident."""
    return len(set(part.start[: len(reading.start)])) >= FEWEST_ROWS and _same_start(part, reading)


def _check_kinds(old: Table, new: Table) -> None:
    """Among the first few rows of a file, a typo would pass for a column of words."""
    for name, column in new.text.items():
        earlier = old.column(name)
        if column.levels and isinstance(earlier, np.ndarray):
            numbers = earlier[~empty_cells(earlier)]
            if (numbers != numbers.round()).any():
                raise new.error(
                    f"column {quote(name)} has {quote(column.levels[0])}, and had numbers before"
                )


def _last(pieces: Sequence[Table], rows: int) -> list[Table]:
    skipped, found = sum(map(len, pieces)) - rows, []
    for piece in pieces:
        if skipped <= 0:
            found.append(piece)
        elif skipped < len(piece):
            found.append(compact(replace(piece.take(np.arange(skipped, len(piece))), unlabelled=0)))
        skipped -= len(piece)
    return found

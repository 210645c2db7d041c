"""The rows of a file, a folder or a pattern, followed through appends, edits and rotations."""

import hashlib
import logging
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key
from fedmocha.data.table import Declaration, Table
from fedmocha.device_agent.files.bounds import Bounds
from fedmocha.device_agent.files.joining import appended, whole_table
from fedmocha.device_agent.files.parts import ROWS_TO_A_KIND, Part, Parts
from fedmocha.device_agent.files.siblings import Sibling, Siblings
from fedmocha.storage.kept_rows import KeptRows, Unusable
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.device import JSON_LINES, read_device
from fedmocha.tables.file_names import FileNames, Listing, age_order, suffix_of
from fedmocha.tables.growing import Change, GrowingFile
from fedmocha.tables.layout import Header, NoRowsError, Request
from fedmocha.tables.pieces import Appended
from fedmocha.tables.readings import Reading, salvage
from fedmocha.tables.shaping import empty_cells, labelled, shape

_LOOKS_TO_MISS = 4  # A file may be absent for fewer than these before that is told.
_LOOKS_BETWEEN_REMINDERS = 120
_LOOKS_FOR_A_REWRITE = 1200
_BYTES_WORTH_ARROW = 8 * 2**20  # Of all the files. Less is read in a quarter of a second anyway.
_log = logging.getLogger(__name__)


class FollowedRows:
    """It reads no clock, and counts its looks instead."""

    def __init__(
        self,
        path: Path,
        state: Path | None = None,
        *,
        label: str | None = None,
        ignore: Sequence[str] = (),
        columns: Columns = None,
        max_rows: int | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        """Rows are kept in `state`. Without `bounds`, memory is taken to be plenty."""
        self._names = FileNames(path, state)
        self._path, self._request = path, Request(label, ignore, columns=read_columns(columns))
        self.bounds = bounds or Bounds(max_rows, math.inf, private=self._request.lenient)
        self._store = KeptRows(state)
        facts = self._store.facts
        self._headers = {name: Header(**each) for name, each in facts.get("headers", {}).items()}
        """By the file's name, and the latest of all by an empty one."""
        self._options: list[str] = facts.get("options", _options(self._request))
        """That the stored rows were read with."""
        self._siblings = Siblings(facts["siblings"]) if "siblings" in facts else None
        self._begin()
        self._given: Table | Appended | None = None
        self._columns: frozenset[str] | None = None
        """The keys of that table's columns, or None if it has all that any row has."""
        self._told, self._untold_for = "", 0
        """The error that has been raised and not yet undone by rows, and the looks since."""

    def _begin(self) -> None:
        self._parts = Parts(self._store)
        self._files: dict[str, GrowingFile] = {}
        self._faults: dict[str, InputError] = {}
        self._emptied: set[str] = set()
        """The names of the files that are there and have no rows."""
        self._waiting: set[str] = set()
        """The stamps of siblings that are not to be read before the next rotation."""
        self._looks_left: dict[str, int] = {}
        """For each file that seems to be half written, until it is taken as it is."""
        self._misfit: InputError | None = None
        """Why the parts do not make one table."""
        self._missed, self._starting, self._unsaved = 0, True, False

    def read(self) -> Table:
        """Every row. A fault is raised only if there are none, and otherwise by the next `poll`."""
        self._starting = True
        self._look()
        self._parts.changed = True
        if not isinstance(rows := self._news(), Table):
            error = self.fault or InputError(f"{self._path} is being replaced")
            self._told = str(error)
            raise error
        return rows

    def poll(self) -> Table | Appended | None:
        """Every row, if any has changed or a fault has cleared. A fault is raised once."""
        self._look()
        rows, fault = self._news(), self.fault
        self._untold_for -= 1
        # While one file is bad and another grows, the two would take turns in the log.
        due = self._told or self._untold_for <= 0
        if rows is None and fault and str(fault) != self._told and due:
            self._told, self._untold_for = str(fault), _LOOKS_BETWEEN_REMINDERS
            raise fault
        if fault is None:
            self._untold_for = 0
            if rows is None and self._told:
                rows = self._given
        if rows is not None:
            self._told = ""
        return rows

    @property
    def fault(self) -> InputError | None:
        """Why there may be rows that it does not have."""
        for name, error in self._faults.items():
            if name not in self._emptied or self._given is None:
                return error
        if self._missed < _LOOKS_TO_MISS:
            return self._misfit
        if self._names.is_one_file:
            return InputError(f"cannot read {self._path}: No such file or directory")
        return InputError(f"{self._path} holds no table: no file is there, or none that fits")

    def rotated(self) -> list[Table]:
        return self._parts.rotated()

    def future(self) -> list[Table]:
        """The rows of the newest file that have no label, read now. Any thread may call it."""
        for name, path in list(self._names.listing().files.items())[-1:]:
            request = replace(self._request, seen=set(), unlabelled=True)
            with suppress(NoRowsError):
                table = read_device(path, replace(request, header=self._header_of(name)))
                return [table.take(np.flatnonzero(empty_cells(table.target)))]
        return []

    def forget(self) -> None:
        """Erase the kept rows. The next `poll` has only what FILE names, which may be nothing."""
        self._store.erase()
        self._siblings = None
        self._begin()
        self._parts.changed = self._unsaved = True
        self._store.save({"headers": self._facts_of_headers()})

    def close(self) -> None:
        self._store.close()

    # A look at the files

    def _look(self) -> None:
        listing, starting = self._names.listing(), self._starting
        self._starting = False
        self._missed = 0 if listing.files else self._missed + (_LOOKS_TO_MISS if starting else 1)
        for part in self._parts if starting else ():
            part.name, part.live = self._names.respelled(part.name, listing), False
        if self._siblings is None:
            # What was rotated before the device first looked is not its own.
            self._siblings, self._unsaved = Siblings({}), True
            for sibling in self._siblings.fresh(listing.siblings):
                self._siblings.note(sibling)
        for name in self._files.keys() - listing.files.keys():
            self._lose(name, others=bool(listing.files))
        for name, path in listing.files.items():
            if name not in self._files or self._files[name].path != path:
                self._files[name] = GrowingFile(path)
        rewritten = {name for name in listing.files if self._follow(name, starting)}
        for name in sorted(
            {*rewritten, *listing.siblings.values()}, key=lambda n: age_order(Path(n))
        ):
            if name in rewritten:
                self._read_whole(name, listing, starting)
                self.bounds.enforce(self._parts)
            else:
                rotating = name not in listing.files or name in self._emptied
                self._read_siblings(name, listing, rotating=rotating)
        self.bounds.enforce(self._parts)
        if (self._unsaved or self._parts.added or self._parts.changed) and self._may_save():
            self._unsaved = not self._store.save(self._facts())

    def _may_save(self) -> bool:
        """A start that has found nothing leaves no trace, in case its path is a typo."""
        return bool(self._headers or self._store.batches or self._store.facts or self._given)

    def _lose(self, name: str, *, others: bool) -> None:
        del self._files[name]
        self._faults.pop(name, None)
        self._emptied.discard(name)
        self._looks_left.pop(name, None)
        if (part := self._parts.latest(name)) and part.live:
            if others:
                _log.info("%s has gone, and its rows stay", name)
                self._parts.changed |= not self._parts.is_whole(part)
            self._parts.release(part)
            self._unsaved = True

    def _follow(self, name: str, starting: bool) -> bool:
        """Take what was appended, and say whether the file is to be read whole."""
        file = self._files[name]
        if overdue := self._looks_left.get(name) == 1:
            _log.info("%s has stayed short, and is taken as it is", name)
        if name in self._looks_left:
            self._looks_left[name] -= 1
        if (change := Change.REWRITTEN if starting or overdue else file.poll()) is Change.NONE:
            return False
        part = self._parts.latest(name)
        if isinstance(change, Table):
            if not (part and part.live):
                return True
            self._parts.append(part, change)
            part.modified = file.modified
        elif part:
            part.live = False
        return change is Change.REWRITTEN

    def _read_whole(self, name: str, listing: Listing, starting: bool) -> None:
        file, parts, earlier = self._files[name], self._parts, self._parts.latest(name)
        request = self._request_for(name, file.path)
        read = partial(file.read, request, self.bounds.rows_to_store)
        # A last line without an end may be half written, unless it was there all along.
        open_line = file.open_line()
        settled = bool(open_line) and (starting or bool(earlier and earlier.open_line == open_line))
        self._unsaved = True
        self._faults.pop(name, None)
        self._emptied.discard(name)
        try:
            reading = read(open_line=settled)
            if reading and reading.open_line and earlier and reading.count < FEWEST_ROWS:
                reading = reading if earlier.open_line == open_line else read(open_line=False)
            if reading is None or self._awaits_rest(name, reading):
                return
            self._adopt_options()
            if not (part := self._go_on(name, reading)):
                self._read_siblings(name, listing, rotating=True)
                if parts.latest(name) is not earlier or parts.added or parts.changed:
                    part = self._go_on(name, reading)
                part = part or parts.begin(name, reading, live=True)
        except NoRowsError as error:
            self._faults[name] = error
            self._emptied.add(name)
            self._read_siblings(name, listing, rotating=True)
        except InputError as error:
            self._faults[name] = error
            file.distrust(error)
            return
        else:
            part.modified, part.open_line = file.modified, open_line * reading.open_line
        self._note_header(name, request.header)

    def _awaits_rest(self, name: str, reading: Reading) -> bool:
        """Of a file that seems to be half written, if older rows have been dropped: those would
        come back, and pass for the newest. The stored rows stand in for it meanwhile."""
        part = self._parts.latest(name)
        has_dropped = part and not self.bounds.holds_all(part.count, reading.pieces[0])
        if part and has_dropped and self._parts.is_cut_short(part, reading):
            if name not in self._looks_left:
                _log.info("%s has lost its newest rows: waiting in case it is half written", name)
            if self._looks_left.setdefault(name, _LOOKS_FOR_A_REWRITE) > 0:
                return True
        self._looks_left.pop(name, None)
        return False

    def _go_on(self, name: str, reading: Reading) -> Part | None:
        parts, grown = self._parts, self._files[name].has_only_grown
        if part := parts.resume(name, reading, live=True):
            return part
        return parts.revise(name, reading, live=True, surely=grown)

    def _read_siblings(self, name: str, listing: Listing, *, rotating: bool) -> None:
        """They hold the rows that were written between the last look and a rotation. A logger may
        also go on writing to one for a while."""
        assert self._siblings is not None
        latest = self._parts.latest(name)
        # While its file is being rewritten or cannot be read, it is too early to tell.
        if not (rotating or (latest and latest.live and self._parts.has_kept(name))):
            return
        for sibling in self._siblings.fresh(listing.siblings):
            if listing.siblings[sibling.path] != name:
                continue
            if rotating or sibling.stamp not in self._waiting:
                if self._read_sibling(name, sibling, rotating=rotating):
                    self._siblings.note(sibling)
                    self._unsaved = True
                else:
                    self._waiting.add(sibling.stamp)
                self.bounds.enforce(self._parts)

    def _read_sibling(self, name: str, sibling: Sibling, *, rotating: bool) -> bool:
        """Says whether it has been dealt with."""
        assert self._siblings is not None
        parts, request = self._parts, self._request_for(name, Path(name))
        latest = parts.latest(name)
        try:
            reading = salvage(sibling.path, request, self.bounds.rows_to_store)
            if not sibling.is_unchanged():
                return False
            self._adopt_options()
            if parts.resume(name, reading, live=False) or self._siblings.is_copy(sibling):
                return True
            # An older one is somebody's backup.
            if rotating and sibling.modified >= (latest.modified if latest else 0):
                if not parts.revise(name, reading, live=False):
                    parts.begin(name, reading, live=False)
                self._note_header(name, request.header)
        except NoRowsError:
            return True
        except InputError as error:
            if not (rotating and sibling.is_unchanged()):
                return False
            _log.warning("the rows of a rotated file are left out: %s", error)
        return rotating

    def _header_of(self, name: str) -> Header:
        """A copy, since reading a file changes it."""
        return replace(self._headers.get(name) or self._headers.get("") or Header())

    def _request_for(self, name: str, path: Path) -> Request:
        size = 0
        with suppress(OSError):  # The reader names the cause.
            size = path.stat().st_size
        return replace(
            self._request,
            without_arrow=0 < size * len(self._files) < _BYTES_WORTH_ARROW,
            seen=set(self._request.seen),
            piece_cells=self.bounds.piece_cells,
            suffix=suffix_of(path),
            header=self._header_of(name),
            rotated=self._parts.latest(name) is not None,
        )

    def _note_header(self, name: str, header: Header | None) -> None:
        if header and header.cells:
            self._headers[""] = self._headers[name] = header
            if len(self._headers) > 2:
                others = {name: each for name, each in self._headers.items() if name in self._files}
                self._headers = {n: each for n, each in others.items() if each != header}
                self._headers[""] = header

    def _adopt_options(self) -> None:
        """The stored rows were read with other options, and these have now proved sound."""
        request, (target, _) = self._request, self._options

        def reshaped(rows: Table) -> Table:
            if target != key(request.target):
                raise InputError("they were read with another `label=`")
            undeclared = replace(rows, declared={}, declared_target=Declaration())
            return labelled(shape(undeclared, request))

        if self._options != (options := _options(request)):
            self._parts.reshape(reshaped)
            self._options = options

    def _facts(self) -> dict[str, Any]:
        assert self._siblings is not None
        own = {"options": self._options, "siblings": self._siblings.facts()}
        return own | {"headers": self._facts_of_headers()} | self._parts.facts()

    def _facts_of_headers(self) -> dict[str, Any]:
        return {name: asdict(each) for name, each in self._headers.items()}

    # What the holder gets

    def _news(self) -> Table | Appended | None:
        parts, columns = self._parts, self._live_columns()
        added, changed = parts.added, parts.changed or columns != self._columns
        if not (added or changed) or self._options != _options(self._request):
            return None
        rows = None
        if self._given is not None and not (changed or self._misfit):
            rows = appended(self._given, added, columns, self.bounds.max_rows)
        self._misfit = None
        try:
            rows = self._whole(columns) if rows is None else rows
        except InputError as error:
            self._misfit = error
        parts.added, parts.changed, self._columns = [], False, columns
        self._given = self._given if rows is None else rows
        return rows

    def _whole(self, columns: frozenset[str] | None) -> Table | None:
        parts, live = self._parts, [each for each in self._parts if each.live]
        files = {
            part: self._files[part.name].rereader() for part in live if not parts.is_whole(part)
        }
        join = partial(whole_table, parts, files, columns, self.bounds, str(self._path))
        try:
            return self._named(join(self._given))
        except Unusable:
            raise
        except InputError as error:
            kept = [each for each in parts if not each.live]
            if not kept or sum(each.count for each in live) < ROWS_TO_A_KIND:
                raise
            _log.warning("the kept rows go, since they do not fit the new ones: %s", error)
        for part in kept:
            parts.remove(part)
        self._unsaved = True
        return self._named(join(self._given))

    def _named(self, table: Table | None) -> Table | None:
        """Stored rows do not say what their target was called."""
        return None if table is None else replace(table, label=self._request.target)

    def _live_columns(self) -> frozenset[str] | None:
        """A column that no file has any more goes from the kept rows too. In JSON Lines, any row
        may lack one."""
        live = [each for each in self._parts if each.live]
        if any(suffix_of(Path(each.name)) in JSON_LINES for each in live[-1:]):
            return None
        unsettled = len(live) + len(self._emptied) < len(self._files)
        columns = frozenset[str]().union(*(each.columns for each in live))
        if not live or (unsettled and self._columns is not None and columns <= self._columns):
            return self._columns
        return columns


def _options(request: Request) -> list[str]:
    said = sorted(map(key, request.ignore)), sorted(map(ascii, request.columns.items()))
    return [key(request.target), hashlib.sha256(ascii(said).encode()).hexdigest()]


def rotated_rows(state: Path) -> list[Table]:
    """Of a device that is not running, as of its last look."""
    with closing(KeptRows(state)) as store:
        return Parts(store).rotated()


def erase_kept_rows(state: Path) -> None:
    """Of a device that is not running. The header stays, since its file may no longer have one."""
    with closing(KeptRows(state)) as store:
        headers = store.facts.get("headers")
        store.erase()
        store.save({"headers": headers} if headers else {})

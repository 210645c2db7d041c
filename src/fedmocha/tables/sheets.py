"""Finding the table in a CSV, TSV or Excel file, among titles, notes and empty space."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_FEATURES
from fedmocha.core.words import key, listing, quote
from fedmocha.data.table import Table, Text
from fedmocha.preprocessing.kinds.moments import looks_like_date
from fedmocha.tables.builder import Builder, batch_rows
from fedmocha.tables.cells import Row, Sheet, open_sheets
from fedmocha.tables.layout import Header, NoTargetError, Request
from fedmocha.tables.numbers import is_numeral
from fedmocha.tables.values import unguard

log = logging.getLogger(__name__)

_MOST_UNIT_ROWS = 3
_ROWS_TO_A_CHOICE = 3
_TOTALS = frozenset({"total", "totals", "total:", "grand total", "sum"})


def read_sheet(path: Path, request: Request) -> tuple[Table, Text | None]:
    with open_sheets(path, request) as sheets:
        if (width := max(len(row[1]) for each in sheets for row in each.head)) > MAX_FEATURES:
            raise InputError(f"{path} has {width:,} columns, and the limit is {MAX_FEATURES:,}")
        sheet = _choose(path, sheets, request)
        source = f"{path}, sheet {quote(sheet.name)}" if len(sheets) > 1 else str(path)
        written, body = _header_and_body(sheet, request, source)
        header = _header(written, source)
        builder = Builder(header, request, source, separator=sheet.separator)
        units = 0 if request.lenient else _unit_rows(body, builder)
        if units:
            log.info("%s: what is above row %d is taken for headers", source, body[units][0])

        def add(rows: Iterable[Row]) -> None:
            # Files that were joined end to end repeat their header.
            rows = (row for row in rows if row[1] != written)
            regular = (_fitting if request.lenient else _regular)(rows, header, source)
            while batch := list(islice(regular, batch_rows(len(header)))):
                numbers, cells = zip(*batch, strict=True)
                builder.add(numbers, list(zip(*cells, strict=False)))
                del batch, cells  # Or two batches would be held while the next is read.

        body = body[units:]
        # A decimal mark is judged from more rows than the head's, unless commas part the cells.
        if sheet.records and sheet.separator == "," and all(header[1:]) and _is_plain(body):
            add(body)
            body = []
            if not request.without_arrow and (numeric := builder.plain_numbers()):
                coded = builder.may_be_codes()
                for batch in sheet.records.plain_batches(len(header), numeric, coded):
                    builder.add(*batch)
        add(chain(body, sheet.rest))
    return builder.finish()


def _header_and_body(sheet: Sheet, request: Request, source: str) -> tuple[list[str], list[Row]]:
    """The header's cells, and the first rows under it."""
    known = request.header if sheet.records else None
    if known and known.cells and _is_headless(sheet.head, known):
        first, *rest = sheet.head
        # A logger that was cut off in the middle of a line writes the rest of it first.
        return known.cells, rest if len(first[1]) < len(known.cells) else sheet.head
    at = _header_position(sheet.head, request, source)
    if known and key(request.target) in map(key, map(request.renamed, sheet.head[at][1])):
        known.cells, known.separator, known.on_top = sheet.head[at][1], sheet.separator, at == 0
    return sheet.head[at][1], sheet.head[at + 1 :]


def _is_headless(head: Sequence[Row], known: Header) -> bool:
    """Whether rows come before any header. A logger that restarts may write one later on."""
    names = {key(cell) for cell in known.cells if cell.strip() and not is_numeral(cell)}
    for position, (_, cells) in enumerate(head):
        shared = len(names.intersection(map(key, cells)))
        if 2 * shared > len(names) or (shared and not any(map(_is_reading, cells))):
            above = (row for _, row in head[:position] if len(row) == len(cells))
            return known.on_top and cells == known.cells and any(all(row[:2]) for row in above)
    return True


def _is_plain(rows: Sequence[Row]) -> bool:
    cells = (cell.strip().casefold() for _, row in rows for cell in row)
    return bool(rows) and not any("," in cell or cell in _TOTALS for cell in cells)


def check_header(path: Path, request: Request) -> None:
    with open_sheets(path, request) as (sheet, *_):
        _header_position(sheet.head, request, str(path))


def _known_count(row: Row, known: set[str], request: Request) -> int:
    return len(known.intersection(map(key, map(request.renamed, row[1]))))


def _choose(path: Path, sheets: Sequence[Sheet], request: Request) -> Sheet:
    if len(sheets) == 1:
        return sheets[0]
    known = request.known_names()
    fits = [max(_known_count(row, known, request) for row in sheet.head) for sheet in sheets]
    best = [sheet for sheet, fit in zip(sheets, fits, strict=True) if fit == max(fits)]
    if len(best) > 1 and max(fits) > 0:
        names = listing([sheet.name for sheet in best])
        raise InputError(f"{path} has a table on each of the sheets {names}: keep one to a file")
    return best[0]


def _header_position(head: Sequence[Row], request: Request, source: str) -> int:
    """The first of the fullest rows among those that name the most columns asked for."""
    # An empty corner, above row names, does not make a header any less full.
    filled = [1 + sum(map(bool, map(str.strip, cells[1:]))) for _, cells in head]
    best, known = (0, 0, 0), request.known_names()
    for position, row in enumerate(head):
        best = max(best, (_known_count(row, known, request), filled[position], -position))
        if best[0] and best[1] == max(filled) and best[0] >= len(known) - 1:
            break
    number, cells = head[-best[2]]
    cells = [cell for cell in map(str.strip, cells) if cell]
    # pandas numbers the columns of a frame that has no names.
    counted = cells == list(map(str, range(len(cells))))
    if not (best[0] or counted) and 2 * sum(map(is_numeral, cells)) >= len(cells):
        raise NoTargetError(
            f"{source} has no header: row {number} holds values, {listing(cells, 6)}. Put a line "
            f"above it that names the {len(head[-best[2]][1])} columns, with the target as `label`"
        )
    return -best[2]


def _unit_rows(body: Sequence[Row], builder: Builder) -> int:
    """How many rows under the header describe its columns, as a logger's units or a survey's
    questions do."""
    for count in range(min(_MOST_UNIT_ROWS, len(body) - 2), 0, -1):
        below = list(zip(*(cells for _, cells in body[count:]), strict=False))
        if all(_describes(cells, below, builder) for _, cells in body[:count]):
            return count
    return 0


def _describes(cells: Sequence[str], below: Sequence[Sequence[str]], builder: Builder) -> bool:
    """Words that never recur, and that are out of place above several columns, or alone above
    one of numbers; or dashes."""
    said = [i for i, cell in enumerate(cells[: len(below)]) if builder.is_filled(i, cell)]
    if not said:
        return {cell.strip() for cell in cells} <= {"", "-"} and cells.count("-") > 1
    if any(
        _is_reading(cells[i]) or cells[i] in below[i] or builder.is_value(i, cells[i]) for i in said
    ):
        return False
    columns = [[cell for cell in below[i] if cell.strip()] for i in said]
    readings = [2 * sum(map(_is_reading, column)) > len(column) for column in columns]
    choices = [0 < _ROWS_TO_A_CHOICE * len(set(column)) <= len(column) for column in columns]
    questions = sum(cells[i].rstrip().endswith("?") for i in said)
    return all(readings) or sum(map(max, readings, choices)) + questions >= 2


def _is_reading(cell: str) -> bool:
    return is_numeral(cell) or looks_like_date(cell.strip())


def _header(cells: Sequence[str], source: str) -> list[str]:
    header = [unguard(cell) for cell in cells]
    header[0] = header[0].removeprefix("# ")  # As numpy.savetxt writes it.
    while len(header) > 1 and not header[-1]:
        header.pop()
    if header[0] in ("", "Unnamed: 0"):
        log.info("%s: the first column has no name, and is left out as row names", source)
        header[0] = ""
    return header


def _fitting(rows: Iterator[Row], header: Sequence[str], source: str) -> Iterator[Row]:
    """Pass on rows that fit the header, and pass over any other."""
    width, skipped = len(header), []
    for number, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            skipped.append(str(number))
        else:
            yield number, cells
    if skipped:
        log.warning("%s: left out for not fitting the header: rows %s", source, listing(skipped))


def _regular(rows: Iterator[Row], header: Sequence[str], source: str) -> Iterator[Row]:
    """Pass on rows that fit the header, and refuse any other."""
    width = len(header)
    unnamed = [i for i in range(1, width) if not header[i]]
    totals: list[int] = []
    number = 0
    for number, cells in rows:
        if len(cells) < width or (len(cells) > width and any(map(str.strip, cells[width:]))):
            raise InputError(
                f"{source}: row {number}, which starts with {quote(cells[0])}, does not "
                f"fit the header: it has {len(cells)} of {width} cells"
            )
        for i in unnamed:
            if cells[i].strip():
                raise InputError(f"{source}: row {number}: column {i + 1} has a value and no name")
        if next(filter(None, cells)).strip().casefold() in _TOTALS:
            totals = [*totals[:1], number]
        yield number, cells
    if totals == [number]:
        raise InputError(f"{source}: row {number} looks like a row of totals: delete it")

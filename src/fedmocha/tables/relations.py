"""The files of --graph, --groups and --tasks."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.graph import graph_from_edges, graph_from_matrix
from fedmocha.core.job import Graph
from fedmocha.core.words import key, listing, quote
from fedmocha.tables.cells import HEAD_ROWS, Row, read_cells
from fedmocha.tables.numbers import find_mark, is_numeral, parse_number
from fedmocha.tables.values import Spelling, as_name, as_text, unguard

_DEVICE = ("device", "name", "id")
_GROUP = ("group", "task", "cluster")
_ENDS = ("source", "target", "from", "to", "device", "other", "device1", "device2")
_WEIGHT = ("weight", "similarity")


def read_assignment(path: Path) -> dict[str, str]:
    """Each device's group or task, from two columns or from those headed `device` and `group`."""
    rows = read_cells(path)
    try:
        header, body = _split(rows, _DEVICE + _GROUP)
        device, group = _column(header, _DEVICE), _column(header, _GROUP)
        rest = [i for i in range(len(header)) if i not in (device, group)]
        if len(rest) != (device, group).count(None) and None in (device, group):
            raise InputError("it needs two columns, device and group (or task)")
        device = rest.pop(0) if device is None else device
        group = rest.pop(0) if group is None else group
        same = _sameness([_name(row, device) for row in body])
        labels = as_text([_name(row, group) for row in body], same=same)
        assignment: dict[str, str] = {}
        for row, code in zip(body, labels.codes, strict=True):
            name = _name(row, device)
            if code < 0:
                raise InputError(f"row {row[0]} does not say where {quote(name)} belongs")
            if assignment.setdefault(name, labels.levels[code]) != labels.levels[code]:
                raise InputError(f"row {row[0]} puts {quote(name)} in a second place")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return assignment


def read_graph(path: Path) -> Graph:
    """Edges (source, target and perhaps weight), or Ω under a header of the devices' names."""
    rows = read_cells(path)
    try:
        header, body = _split(rows, _ENDS + _WEIGHT)
        if sum(cell in _ENDS + _WEIGHT for cell in header) < 2 and (matrix := _matrix(rows)):
            return matrix
        weight = _column(header, _WEIGHT)
        ends = [i for i, cell in enumerate(header) if cell in _ENDS]
        rest = [i for i in range(len(header)) if i != weight and i not in ends]
        if len(ends) + len(rest) <= 2 + (weight is None):
            while len(ends) < 2 and rest:
                ends.append(rest.pop(0))
            weight = rest.pop() if rest else weight
        if len(ends) != 2 or (weight is None and rest):
            raise InputError(
                "it needs the columns source, target and weight, "
                "or a square matrix with the devices' names above it"
            )
        weights = [[1.0]] * len(body) if weight is None else _numbers(body, [weight])
        return graph_from_edges(
            (_name(row, ends[0]), _name(row, ends[1]), values[0])
            for row, values in zip(body, weights, strict=True)
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _split(rows: Sequence[Row], known: Collection[str]) -> tuple[list[str], list[Row]]:
    """The header's keys, which are empty where there is none, and the rows below it."""
    fits = [sum(key(cell) in known for cell in cells) for _, cells in rows[:HEAD_ROWS]]
    headed = max(fits) > 0
    table = _trimmed(rows[fits.index(max(fits)) :] if headed else _without_titles(rows))
    if len(table) <= headed:
        raise InputError("it has no rows")
    header = [key(cell) if headed else "" for cell in table[0][1]]
    return header, table[headed:]


def _without_titles(rows: Sequence[Row]) -> Sequence[Row]:
    """The rows from the first that is as full as the table's, but for an empty corner."""
    filled = [sum(map(bool, cells)) for _, cells in rows[:HEAD_ROWS]]
    least = max(max(filled) - 1, min(max(filled), 2))
    return rows[next(i for i, count in enumerate(filled) if count >= least) :]


def _trimmed(rows: Sequence[Row]) -> list[Row]:
    """Rows of one length, without the columns that are empty throughout."""
    used = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell})
    return [(number, [cells[i] if i < len(cells) else "" for i in used]) for number, cells in rows]


def _column(header: Sequence[str], words: Sequence[str]) -> int | None:
    return next((header.index(word) for word in words if word in header), None)


def _matrix(rows: Sequence[Row]) -> Graph | None:
    """Ω, if the rows are shaped like it: names on top and, perhaps, down the side."""
    top, *body = _trimmed(_without_titles(rows))
    width = len(top[1])
    if width == len(body) and all(map(is_numeral, body[0][1])):
        names = [_name(top, i) for i in range(width)]
        return graph_from_matrix(_numbers(body, range(width)), names)
    if width != len(body) + 1 or not body:
        return None
    side = next((i for i, cell in enumerate(body[0][1]) if not is_numeral(cell)), 0)
    columns = [i for i in range(width) if i != side]
    # So few columns could as well be edges, unless the corner is empty.
    doubtful = width <= 3 and bool(top[1][side])
    if is_numeral(top[1][side]) or (doubtful and width == 2):
        return None
    names = [_name(top, i) for i in columns]
    same = _sameness(names)
    by_name = {same(_name(row, side)): row for row in body}
    if missing := [name for name in names if same(name) not in by_name]:
        if doubtful:
            return None
        raise InputError(f"Ω has a column but no row for {listing(missing)}")
    return graph_from_matrix(_numbers([by_name[same(name)] for name in names], columns), names)


def _sameness(devices: Sequence[str]) -> Spelling:
    """Spelling is forgiven, except where it alone tells two of these devices apart."""
    counts = Counter(map(key, set(devices)))
    return lambda name: name if counts[key(name)] > 1 else key(name)


def _name(row: Row, column: int) -> str:
    if not row[1][column]:
        raise InputError(f"row {row[0]} has an empty cell where a name should be")
    return as_name(unguard(row[1][column]))


def _numbers(rows: Sequence[Row], columns: Sequence[int]) -> list[list[float]]:
    mark, doubtful = find_mark(cells[i] for _, cells in rows for i in columns)
    if doubtful and "," in doubtful:
        raise InputError(f"the comma in {quote(doubtful)} could mark decimals or thousands")

    def number(row: Row, column: int) -> float:
        value = parse_number(row[1][column], mark or ".")
        if value is None:
            raise InputError(f"row {row[0]}: {quote(row[1][column])} is not a number")
        return value

    return [[number(row, column) for column in columns] for row in rows]

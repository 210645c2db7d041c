"""Checks on relationships that the user gives, and their form as a `Graph`."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedmocha.core.errors import InputError
from fedmocha.core.job import Graph
from fedmocha.core.limits import MAX_MAGNITUDE

# Relative to the largest entry: what single precision, or six printed digits, can leave behind.
_ROUNDING = 1e-5


def graph_from_matrix(matrix: ArrayLike, names: Sequence[str]) -> Graph:
    """Ω itself, which must be symmetric and positive semidefinite."""
    try:
        omega = np.asarray(matrix, np.float64)
    except (TypeError, ValueError):
        raise InputError("Ω must be a matrix of numbers") from None
    if not names or omega.shape != (len(names), len(names)):
        raise InputError(f"Ω must be {len(names)} × {len(names)}, not of shape {omega.shape}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"Ω names {name!r} more than once")
    for row, column in np.argwhere(~(np.abs(omega) <= MAX_MAGNITUDE))[:1]:
        raise InputError(f"Ω has no usable number for {names[row]!r} and {names[column]!r}")
    slack = _ROUNDING * np.abs(omega).max()
    for row, column in np.argwhere(np.abs(omega - omega.T) > slack)[:1]:
        raise InputError(
            f"Ω is not symmetric: it has {omega[row, column]:g} for {names[row]!r} and "
            f"{names[column]!r}, but {omega[column, row]:g} the other way round"
        )
    omega = (omega + omega.T) / 2
    # A Laplacian is kept as its edges, so that an absent device does not pull its neighbours to 0.
    laplacian = bool((np.triu(omega, 1) <= 0).all() and (np.abs(omega.sum(axis=1)) <= slack).all())
    if laplacian:
        omega = -np.triu(omega, 1)
    else:
        least = np.linalg.eigvalsh(omega)[0]
        if least < -slack:
            raise InputError(
                f"Ω is not positive semidefinite: its least eigenvalue is {least:.3g} "
                "(to give similarities, list them as edges: device, device, weight)"
            )
        omega[np.diag_indices_from(omega)] -= min(least, 0)
    rows, columns = np.nonzero(omega)
    entries = zip(rows.tolist(), columns.tolist(), omega[rows, columns].tolist(), strict=True)
    return Graph(tuple(names), tuple(entries), laplacian)


def graph_from_edges(edges: Iterable[tuple[str, str, float]]) -> Graph:
    """Ω as the Laplacian of weighted edges. An edge may be listed in both directions."""
    places: dict[str, int] = {}
    weights: dict[tuple[int, int], float] = {}
    for one, other, weight in edges:
        if not 0 <= weight <= MAX_MAGNITUDE:
            raise InputError(
                f"the edge between {one!r} and {other!r} weighs {weight:g}, but Ω is positive "
                f"semidefinite only for weights from 0 to {MAX_MAGNITUDE:g}"
            )
        low, high = sorted(places.setdefault(name, len(places)) for name in (one, other))
        if weights.setdefault((low, high), weight) != weight:
            raise InputError(
                f"Ω is not symmetric: the edge between {one!r} and {other!r} "
                f"weighs both {weights[low, high]:g} and {weight:g}"
            )
    entries = tuple((i, j, float(weight)) for (i, j), weight in weights.items() if i != j)
    return Graph(tuple(places), entries, laplacian=True)

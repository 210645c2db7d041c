"""Ω as a person can take it in: a small map ordered by cluster, and nearest neighbours."""

import numpy as np

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.relationships import Relationships
from fedmocha.protos.v1.status_pb2 import Neighbour, RelationshipMap, RelationshipRow

MAP_ROWS = 100
NEIGHBOURS = 5
_ENTRIES_AT_ONCE = 1_000_000
_EQUAL = 1e-9


def evenly(total: int, most: int) -> Indices:
    """Up to `most` positions out of `total`, the first and the last among them."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(np.int64)


def relationship_map(relationships: Relationships | None) -> RelationshipMap:
    if relationships is None:
        return RelationshipMap()
    names = relationships.names
    rows = evenly(len(names), MAP_ROWS)
    rows = rows[_cluster_order(relationships.similarity(rows, rows))]
    similarity = relationships.similarity(rows, rows).round(4)
    return RelationshipMap(
        tasks=len(names),
        rows=[
            RelationshipRow(name=names[row], similarity=values, neighbours=nearest)
            for row, values, nearest in zip(
                rows, similarity.tolist(), neighbours(relationships, rows), strict=True
            )
        ],
    )


def neighbours(relationships: Relationships, rows: Indices) -> list[list[Neighbour]]:
    """For each of `rows`, the tasks most like it. None are, where all are equally alike."""
    names = relationships.names
    everyone, most = np.arange(len(names)), min(NEIGHBOURS, len(names))
    step, found = max(_ENTRIES_AT_ONCE // len(names), 1), []
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        for row, alike in zip(some, relationships.similarity(some, everyone), strict=True):
            if len(names) > 2 and np.ptp(np.delete(alike, row)) < _EQUAL:
                alike[:] = 0
            alike[row] = 0
            best = sorted(np.argpartition(-alike, most - 1)[:most], key=lambda i: (-alike[i], i))
            found.append(
                [Neighbour(name=names[i], similarity=alike[i]) for i in best if alike[i] > 0]
            )
    return found


def _cluster_order(similarity: Array) -> list[int]:
    """The leaves of average-linkage clustering, joined at their most alike ends.

    SciPy has this, but importing it would hold up the coordinator's rounds for half a second.
    """
    chains = [[row] for row in range(len(similarity))]
    linkage, first = similarity.copy(), 0
    np.fill_diagonal(linkage, -np.inf)
    for _ in chains[1:]:
        first, second = divmod(int(linkage.argmax()), len(linkage))
        a, b = chains[first], chains[second]
        joins = [(left, right) for left in (a, a[::-1]) for right in (b, b[::-1])]
        left, right = max(joins, key=lambda join: similarity[join[0][-1], join[1][0]])
        chains[first] = left + right
        merged = (len(a) * linkage[first] + len(b) * linkage[second]) / (len(a) + len(b))
        linkage[first] = linkage[:, first] = merged
        linkage[second] = linkage[:, second] = -np.inf
    return chains[first]

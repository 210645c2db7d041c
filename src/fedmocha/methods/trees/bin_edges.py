"""Bin edges from devices' sketches of their columns."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from fedmocha.core.arrays import no_singles
from fedmocha.methods.trees.messages import Sketch
from fedmocha.models.forest import MOST_COLUMNS, MOST_THRESHOLDS, BinEdges
from fedmocha.preprocessing.quantiles import thresholds
from fedmocha.protocol.outline import Schema


def bin_edges_from(found: Sequence[tuple[Sketch, int]], schema: Schema) -> BinEdges:
    """Each sketch comes with the number of its rows, and all count equally."""
    spreads = [sketch.spread for sketch, _ in found if sketch.spread > 0]
    scale = median_low(spreads) if spreads else schema.target_spread or 1.0
    if not found:
        return BinEdges((), b"", no_singles(), scale)
    votes = Counter(column for sketch, _ in found for column in sketch.columns)
    columns = np.array(sorted(column for column, _ in votes.most_common(MOST_COLUMNS)), np.intp)
    aligned = []
    for sketch, _ in found:
        points = sketch.points.reshape(len(sketch.columns), -1)
        _, ours, theirs = np.intersect1d(columns, sketch.columns, return_indices=True)
        aligned.append(np.full((len(columns), points.shape[1]), np.nan, np.float32))
        aligned[-1][ours] = points[theirs]
    edges = thresholds(aligned, [rows for _, rows in found], MOST_THRESHOLDS)
    counts = (edges < np.inf).sum(axis=1, dtype=np.uint8)
    kept = tuple(columns[counts > 0].tolist())
    return BinEdges(kept, counts[counts > 0].tobytes(), edges[edges < np.inf], scale)

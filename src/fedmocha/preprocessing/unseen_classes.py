"""How little a newcomer's first labels tell, while they lack most of the fleet's classes.

A fit to a few rows of one class answers with that class everywhere. So the classes that are lacking
count as rows still to come.
"""

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.protocol.outline import Schema

ENOUGH_EVIDENCE = 0.5
_ROWS_TO_SHOW_ALL = 200  # A class that is still lacking after so many is taken to be rare there.
_ROWS_TO_SHOW_ONE = 5  # Or half as many as the fleet's share would give, if that is fewer.


def share_of_evidence(schema: Schema, counts: Indices) -> float:
    """From 0 to 1, for rows with so many of each of the fleet's classes."""
    if not schema.classes:
        return 1.0
    rows, shares = int(counts.sum()), np.array(schema.class_shares)
    wanted = np.clip(rows * shares / 2, 1, _ROWS_TO_SHOW_ONE)
    lacking = float(shares @ np.maximum(1 - counts / wanted, 0))
    share = rows / (rows + _ROWS_TO_SHOW_ALL * lacking)
    # One class alone shows no boundary.
    return share if share >= ENOUGH_EVIDENCE or np.count_nonzero(counts) > 1 else 0.0

"""How little a newcomer's first labels tell, while they lack most of the fleet's classes.

A fit to a few rows of one class answers with that class everywhere. So the classes that are lacking
count as rows still to come.
"""

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.protocol.outline import Schema

ENOUGH_EVIDENCE = 0.5
_ROWS_TO_SHOW_ALL = 200  # A class that is still lacking after so many is taken to be rare there.


def share_of_evidence(schema: Schema, rows: int, seen: Indices) -> float:
    """From 0 to 1, for rows that have the classes at the positions `seen`."""
    lacking = np.delete(schema.class_shares, seen[seen >= 0]).sum() if schema.classes else 0.0
    share = rows / (rows + _ROWS_TO_SHOW_ALL * float(lacking))
    # One class alone shows no boundary.
    return share if share >= ENOUGH_EVIDENCE or len(seen) > 1 else 0.0

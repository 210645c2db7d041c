"""How a device keeps single rows out of what it sends."""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array


class Cover(NamedTuple):
    fewest_rows: int = 1
    """That may be told apart. 1 is for rows that have nobody to be kept from."""
    secret: int = 0
    """New with each version of the rows."""
    exact: bool = True
    """These are the first rows that it has told of, so there is nothing to subtract from."""

    def weights(self, rows: int) -> Array | None:
        """Secret weights for the rows of a mean. Two such means differ by a part of every row, and
        so by no single one, whichever rows or cells have changed between them. They are those of
        the Bayesian bootstrap, which leaves a mean off by about its own standard error."""
        if self.exact:
            return None
        weights = np.random.default_rng(self.secret).exponential(size=rows)
        return np.asarray(weights / weights.mean())

    def milder_weights(self, rows: int) -> Array:
        """Half as uneven, for sums that a model is made or judged by. If `exact`, all 1."""
        weights = self.weights(rows)
        return np.ones(rows) if weights is None else (1 + weights) / 2


NO_COVER = Cover()

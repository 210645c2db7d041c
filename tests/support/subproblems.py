"""One device's subproblem, with its objectives written out independently of the solver."""

import math
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.special import xlogy

from fedmocha.core.job import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from fedmocha.core.losses import make_loss
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver import Solver
from fedmocha.preprocessing.rows import Rows

# The softmax has a solver of its own.
LOSSES = tuple(each for each in CLASSIFICATION_LOSSES + REGRESSION_LOSSES if each != "softmax")
WIDTH = 0.5


def flop_meter(flops=math.inf):
    meter = FlopMeter(1.0)
    meter.limit(flops)
    return meter


def laid_out(x, layout):
    """The same rows as float64, as float32, or as a sparse matrix less an offset."""
    if layout == "sparse":
        offset = -np.median(x, axis=0)
        return Rows(sparse.csr_array(x + offset), offset)
    return Rows(x.astype(layout))


@dataclass
class Subproblem:
    """Minimise Σ c·loss(x·u, y) + ‖u − centre‖²/(2·tau)."""

    loss: str
    x: np.ndarray
    y: np.ndarray
    c: np.ndarray
    centre: np.ndarray
    tau: float

    @classmethod
    def random(cls, loss, n, d, *, tau=30.0, seed=0, x=None):
        """With uneven weights, a fifth of them zero, and cells that float32 holds exactly."""
        rng = np.random.default_rng(seed)
        if x is None:
            x = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6) + rng.normal(size=d)
            x[:, -1] = 1
        x = x.astype(np.float32).astype(float)
        spread = x.std(axis=0) + 1e-9
        y = (x - x.mean(axis=0)) / spread @ rng.normal(size=d) / d**0.5 + 0.4 * rng.normal(size=n)
        if loss in CLASSIFICATION_LOSSES:
            y = np.where(y > 0, 1.0, -1.0)
        c = rng.uniform(0.5, 2, n) * (np.arange(n) % 5 != 4) / n
        return cls(loss, x, y, c, 0.1 * rng.normal(size=d) / (1 + np.abs(x).max(axis=0)), tau)

    def solver(self, layout="float64", copies=1):
        solver = Solver(laid_out(self.x, layout))
        targets, weights = np.tile(self.y, (copies, 1)), np.tile(self.c, (copies, 1))
        solver.pose(make_loss(self.loss, WIDTH), targets, weights)
        return solver

    def zeros(self, copies=1):
        return np.zeros((copies, len(self.y)))

    def improve(self, solver, alpha, **options):
        count = len(alpha)
        defaults = {
            "theta": 1e-9,
            "gap_tolerance": np.zeros(count),
            "max_passes": math.inf,
            "seed": 0,
        }
        return solver.improve(
            alpha,
            tuple(range(count)),
            np.tile(self.centre, (count, 1)),
            np.full(count, self.tau),
            **{"meter": flop_meter(), **defaults, **options},
        )

    def row_losses(self, scores):
        """A CVXPY expression, for scores that are variables or constants."""
        slack, error = 1 - cp.multiply(self.y, scores), scores - self.y
        return {
            "hinge": lambda: cp.pos(slack),
            "smooth-hinge": lambda: cp.huber(cp.pos(slack), WIDTH) / (2 * WIDTH),
            "logistic": lambda: cp.logistic(slack - 1),
            "squared": lambda: cp.square(error) / 2,
            "huber": lambda: cp.huber(error, WIDTH) / 2,
        }[self.loss]()

    def conjugates(self, alpha):
        """Σ (c·loss)*(−alpha), after checking that alpha is feasible."""
        used = self.c > 0
        assert not alpha[~used].any()
        b, y, c = alpha[used] / self.c[used], self.y[used], self.c[used]
        if self.loss in CLASSIFICATION_LOSSES:
            assert np.all((y * b >= 0) & (y * b <= 1))
        if self.loss == "huber":
            assert np.all(np.abs(b) <= WIDTH)
        if self.loss == "logistic":
            return c @ (xlogy(y * b, y * b) + xlogy(1 - y * b, 1 - y * b))
        return c @ ({"hinge": 0, "smooth-hinge": WIDTH}.get(self.loss, 1) * b * b / 2 - b * y)

    def dual(self, alpha):
        v = alpha @ self.x
        return -self.conjugates(alpha) - self.centre @ v - self.tau / 2 * v @ v

    def primal(self, alpha):
        v = alpha @ self.x
        scores = self.x @ (self.centre + self.tau * v)
        return self.c @ self.row_losses(scores).value + self.tau / 2 * v @ v

    def gap(self, alpha):
        return self.primal(alpha) - self.dual(alpha)

    def optimum(self):
        u = cp.Variable(self.x.shape[1])
        penalty = cp.sum_squares(u - self.centre) / (2 * self.tau)
        objective = self.c @ self.row_losses(self.x @ u) + penalty
        return cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)

"""The squared loss in closed form: one eigendecomposition serves every tau and every centre."""

import hashlib
from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.device_agent.solver.attempt import Attempt
from fedmocha.device_agent.solver.design import Design, Task
from fedmocha.device_agent.solver.newton import MOST_UNKNOWNS

EIGEN_FLOPS = 10  # Times the cube of the size.
_MOST_CELLS = 2**24  # Of all a device's decompositions: 128 MB.
LEAST_ROWS = 48  # With fewer, the kernels' own Cholesky factor is quicker, and keeps nothing.


def move(pull: Array, tau: Array, curvature: float, values: Array, vectors: Array) -> Array:
    """How far each model is from its optimum, given X' times its residual and a tall spectrum."""
    along = (pull[..., None, :] @ vectors)[..., 0, :] * (tau / (curvature + tau * values))
    return np.asarray((vectors @ along[..., None])[..., 0])


def digest_of(weights: Array) -> bytes:
    """Problems whose rows have the same weights share a spectrum, from one stage to the next."""
    return hashlib.blake2b(np.ascontiguousarray(weights).data).digest()


class Spectrum:
    """Of X'CX or of √C·XX'·√C, whichever is smaller, for the weights on C's diagonal."""

    def __init__(self, design: Design, weights: Array) -> None:
        self._design, self._weights = design, weights
        self._which = np.flatnonzero(weights)
        self.tall = len(self._which) > design.size
        self.size = min(len(self._which), design.size)
        self.ready = False
        self.building = self._build()
        matrix_flops = design.moment_flops if self.tall else design.gram_flops
        self.flops = matrix_flops(len(self._which)) + EIGEN_FLOPS * self.size**3

    def _build(self) -> Task[None]:
        if self.tall:
            matrix = yield from self._design.moment(self._which, self._weights)
        else:
            matrix = yield from self._design.gram(self._which)
            roots = np.sqrt(self._weights[self._which])
            matrix *= roots * roots[:, None]
        values, self.vectors = np.linalg.eigh(matrix)
        self.values = np.maximum(values, 0)
        self.ready = True
        yield float(EIGEN_FLOPS * self.size**3)

    def solve(self, attempts: Sequence[Attempt]) -> float:
        """Offer each problem its optimum. Returns the flops spent on each."""
        design, which, vectors = self._design, self._which, self.vectors
        curvature = attempts[0].loss.curvature
        tau = np.array([[each.state["tau"]] for each in attempts])
        alpha = np.array([each.problem.alpha for each in attempts])
        errors = np.array([each.problem.targets - each.problem.scores for each in attempts])
        # The step solves (curvature·I + tau·C·XX') step = residual.
        step = self._weights * errors - curvature * alpha
        if self.tall:
            models = move(design.combine(step), tau, curvature, self.values, vectors)
            step = (step - self._weights * design.scores(models)) / curvature
        else:
            roots, gains = np.sqrt(self._weights[which]), 1 / (curvature + tau * self.values)
            step[:, which] = ((step[:, which] / roots) @ vectors * gains) @ vectors.T * roots
        moves, shifts = design.effect(tau * step)
        alpha += step
        for j, attempt in enumerate(attempts):
            attempt.offer(alpha[j], moves[j], shifts[j])
        return (1 + self.tall) * design.effect_flops + 4.0 * self.size**2


class Spectra:
    """The spectra of one set of problems. Those with equal weights, as in one fold, share one."""

    def __init__(self, design: Design, weights: Array, earlier: "Spectra | None") -> None:
        self._by_digest: dict[bytes, Spectrum] = {}
        self.of_problem: list[Spectrum | None] = []
        known = earlier._by_digest if earlier else {}
        room = _MOST_CELLS // max(min(design.count, design.size), 1) ** 2
        for row in weights:
            digest = digest_of(row)
            if digest not in self._by_digest and len(self._by_digest) < room:
                self._by_digest[digest] = known.get(digest) or Spectrum(design, row.copy())
            self.of_problem.append(self._by_digest.get(digest))

    @staticmethod
    def suit(design: Design) -> bool:
        return design.count >= LEAST_ROWS and min(design.count, design.size) <= MOST_UNKNOWNS

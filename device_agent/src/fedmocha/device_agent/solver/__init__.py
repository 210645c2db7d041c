"""The device's anytime solver.

For each problem it minimises Σ (c·loss)*(−α) + centre·v + tau/2·‖v‖² over α, where v = X'α.
Stopped at any moment, it leaves an α that is feasible and no worse.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import newton
from fedmocha.device_agent.solver.attempt import Attempt, make_scratch
from fedmocha.device_agent.solver.design import Design, doubles
from fedmocha.device_agent.solver.schedule import Experience, Schedule
from fedmocha.device_agent.solver.spectral import Spectra
from fedmocha.kernels import SOLVER_STATE, compiled
from fedmocha.kernels.state import GRAM, Subproblem, pass_flops
from fedmocha.preprocessing.rows import Rows

__all__ = ["Progress", "Solver", "clip_to_domain"]


class Progress(NamedTuple):
    """What one call achieved, for each problem that it was given."""

    v: Array
    passes: Array
    """The work done, in units of a coordinate step on every row."""
    theta: Array
    """A proven bound on the share of the possible improvement that was left."""
    solved: bool
    """Whether no problem was cut short by the meter."""
    scores: Array
    """Of the model centre + tau·v."""


def clip_to_domain(alpha: Array, loss: Loss, targets: Array, weights: Array) -> None:
    signs = targets if loss.margin else 1.0
    used = weights > 0
    scale = np.where(used, weights, 1.0)
    inside = np.clip(alpha * signs, scale * loss.low, scale * loss.high)
    alpha[:] = np.where(used, signs * inside, 0.0)


class Solver:
    """Solves any number of problems over one set of rows, and keeps what they can share."""

    __slots__ = ("_classes", "_design", "_experience", "_loss", "_spectra", "_targets", "_weights")

    def __init__(self, rows: Rows) -> None:
        self._design, self._classes = Design(rows), 1
        self._experience = Experience()
        self._spectra: Spectra | None = None

    @property
    def row_flops(self) -> float:
        """The cost of one product with the rows."""
        return self._design.flops

    @property
    def norms(self) -> Array:
        """Each row's squared length."""
        return self._design.norms

    def pose(self, loss: Loss, targets: Array, weights: Array) -> None:
        """Set K problems, from K × n arrays. A row of weight 0 is held out: its α stays 0."""
        self._classes = targets.shape[1] // self._design.count if loss.joint else 1
        length = self._classes * self._design.count
        if not targets.shape == weights.shape == (len(targets), length):
            raise ValueError("targets and weights need a row a problem and a column a row")
        self._loss, self._targets, self._weights = loss, doubles(targets), doubles(weights)
        self._experience.needs_newton = False
        direct = loss.quadratic and Spectra.suit(self._design)
        self._spectra = Spectra(self._design, self._weights, self._spectra) if direct else None

    def improve(
        self,
        alpha: Array,
        problems: tuple[int, ...],
        centre: Array,
        tau: Array,
        *,
        theta: float,
        gap_tolerance: Array,
        max_passes: float,
        meter: Meter,
        seed: int,
    ) -> Progress:
        """Improve the rows `problems` of a feasible K × n `alpha`, in place.

        `centre`, `tau` and `gap_tolerance` have one entry for each of those. A problem is done once
        its proven θ is at most `theta` or its gap at most `gap_tolerance`. Otherwise it stops at
        `max_passes` or with the meter; even with no time at all it makes a little progress.
        """
        design, loss, experience, count = self._design, self._loss, self._experience, len(problems)
        if alpha.shape != self._targets.shape or alpha.dtype != float or not alpha.flags.carray:
            raise ValueError("alpha must be a writable C-ordered float64 array like the targets")
        one_pass = pass_flops(loss, design.width, max(alpha.shape[1], 1))
        schedule = Schedule(design, experience, meter, one_pass, max_passes)
        schedule.charge(3 * count * self._classes * design.flops)

        chosen = slice(None) if problems == tuple(range(len(alpha))) else list(problems)
        if design.layout.kind == GRAM:
            pull = self._by_class(lambda each: design.effect(each)[1], alpha[chosen])
            held = scores = self.scores(centre) + tau[:, None] * pull
        else:
            models = centre + tau[:, None] * self.combine(alpha[chosen])
            held, scores = self._by_class(design.held, models), self.scores(models)
        scratch = make_scratch(design, loss, self._classes)
        states, attempts = np.zeros(count, SOLVER_STATE), []
        experience.calls += 1
        for j, p in enumerate(problems):
            state = states[j : j + 1]
            compiled.open_state(
                state, tau[j], theta, gap_tolerance[j], hash((seed, p, experience.calls))
            )
            problem = Subproblem(self._targets[p], self._weights[p], alpha[p], scores[j], held[j])
            attempts.append(Attempt(design, loss, p, centre[j], problem, state, scratch))
        spectra = [self._spectra.of_problem[p] for p in problems] if self._spectra else []
        solved = not attempts or schedule.run(attempts, spectra)

        passes, bounds, by_newton = np.empty(count), np.empty(count), 0
        for j, attempt in enumerate(attempts):
            passes[j], bounds[j] = attempt.work / one_pass, attempt.theta
            by_newton += attempt.newton is not None and attempt.done
            attempt.newton = None  # An unfinished one and its attempt would keep each other alive.
        # Now and then the cheaper methods get the first try again.
        smooth = loss.curvature > 0 or design.tall
        experience.needs_newton = smooth and 2 * by_newton > count and experience.calls % 8 > 0
        return Progress(self.combine(alpha[chosen]), passes, bounds, solved, scores)

    def make_feasible(self, alpha: Array) -> None:
        """Move a K × n `alpha` to the nearest point of the dual's domain."""
        clip_to_domain(alpha, self._loss, self._targets, self._weights)

    def combine(self, alpha: Array) -> Array:
        """X'α: k × n to k × D."""
        return self._by_class(self._design.combine, alpha)

    def scores(self, models: Array) -> Array:
        """Each model's score of each row: k × D to k × n."""
        return self._by_class(self._design.scores, models)

    def _by_class(self, product: Callable[[Array], Array], array: Array) -> Array:
        if self._classes == 1:
            return product(array)
        return product(array.reshape(len(array) * self._classes, -1)).reshape(len(array), -1)

    def losses(self, problems: tuple[int, ...], scores: Array) -> Array:
        """Σ c·loss(score, y) for each of `problems`, from its row of the k × n `scores`."""
        return np.array([self._total(p, scores[j], False) for j, p in enumerate(problems)])

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        """−Σ (c·loss)*(−α) for each of `problems`, from the whole K × n `alpha`."""
        return np.array([-self._total(p, alpha[p], True) for p in problems])

    def respond(self, problem: int, anchor: Array, scores: Array, stiffness: Array) -> Array:
        """For each row, the a that minimises (c·loss)*(−a) + score·a + stiffness/2·(a − anchor)².

        With no stiffness that is minus a subgradient of c·loss.
        """
        targets, weights = self._targets[problem], self._weights[problem]
        given = (np.full(len(targets), each, np.float64) for each in (anchor, stiffness, scores))
        return newton.respond(self._loss, targets, weights, *given)[0]

    def _total(self, problem: int, points: Array, dual: bool) -> float:
        if points.shape != (self._design.count,):
            raise ValueError(f"expected one value a row, not an array of shape {points.shape}")
        targets, weights = self._targets[problem], self._weights[problem]
        return float(compiled.total(self._loss, targets, weights, doubles(points), dual))

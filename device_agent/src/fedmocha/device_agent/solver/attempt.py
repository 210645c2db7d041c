"""One problem's progress within one call of the solver."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver.design import Design, Task
from fedmocha.kernels import compiled
from fedmocha.kernels.state import DONE, GRAM, SOFTMAX_ROOM, SURVEY, Scratch, Subproblem

_MOST_FACTORED = 768
_LEAST_FACTORED = 64


def make_scratch(design: Design, loss: Loss, classes: int = 1) -> Scratch:
    """Room for the kernels. With a corner in the loss, at most D free rows are independent."""
    room = design.size + 2 if loss.curvature == 0 else max(2 * design.size, _LEAST_FACTORED)
    room = min(room, design.count + 1, _MOST_FACTORED)
    probe = max(design.size + 2, design.count if design.count <= design.width else 0)
    if loss.entropy:
        room, probe = 0, max(design.count, SOFTMAX_ROOM * classes)
    rows = np.empty(design.count + room, np.int64)
    return Scratch(rows, np.empty((room + 3, room)), np.zeros(probe))


class Attempt:
    """Every method moves alpha through here, and only to a point that is better."""

    def __init__(
        self,
        design: Design,
        loss: Loss,
        number: int,
        centre: Array,
        problem: Subproblem,
        states: NDArray[np.void],
        scratch: Scratch,
    ) -> None:
        self.design, self.loss, self.problem = design, loss, problem
        self.number, self.centre, self.states, self.scratch = number, centre, states, scratch
        self.state: Any = states[0]
        self.work = 0.0
        self.theta = 1.0
        self.done = False
        self.newton: Task[None] | None = None

    @property
    def stiffness(self) -> float:
        """How far a typical row can move its own score. Sweeps need about as many passes."""
        design = self.design
        return float(self.state["tau"] * (self.problem.weights @ design.norms)) / design.count

    def losses(self, scores: Array) -> float:
        return float(compiled.total(self.loss, *self.problem[:2], scores, False))

    def conjugates(self, alpha: Array) -> float:
        return float(compiled.total(self.loss, *self.problem[:2], alpha, True))

    def gap_at(self, alpha: Array, scores: Array) -> float:
        """The duality gap of this alpha, if these were its scores."""
        return self.losses(scores) + self.conjugates(alpha) + float(alpha @ scores)

    def descend(self, turn: float, meter: Meter, *, regardless: bool = False) -> None:
        """Sweep and pivot for `turn` flops, or until the meter stops (if not `regardless`)."""
        stage = None
        while stage not in (SURVEY, DONE):
            flops = math.inf if regardless else meter.grant()
            spent, stage = self._advance(turn if flops > 0 else 0.0, flops)
            meter.spend(spent)
            turn -= spent
        meter.spend(len(self.problem.alpha) * self.design.layout.dot_flops)

    def offer(self, alpha: Array, move: Array, shift: Array) -> bool:
        """Take a feasible alpha if it is better, given how it moves the model and the scores."""
        targets, _, old, scores, model = self.problem
        gain = self.conjugates(old) - self.conjugates(alpha)
        gain -= float((alpha - old) @ (scores + 0.5 * shift))
        # Near the optimum the gain is lost in rounding, while the gap can still be closed.
        better = gain >= 0 or gain >= -1e-15 * float(np.abs(alpha) @ np.abs(targets))
        if better:
            old[:] = alpha
            scores += shift
            if self.design.layout.kind != GRAM:
                model += move
            self.state["gain"] += max(gain, 0.0)
            self._advance(0.0, 0.0)
        return better

    def _advance(self, turn: float, flops: float) -> tuple[float, int]:
        layout, norms = self.design.layout, self.design.norms
        spent, stage, self.theta = compiled.advance(
            layout, norms, self.loss, self.problem, self.states, self.scratch, turn, flops
        )
        self.work += spent
        self.done = stage == DONE
        return spent, stage

"""A round's replies as arrays, and the checks that keep a bad one from harming anybody."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedmocha.coordinator.device import Device
from fedmocha.core.arrays import Array, Mask
from fedmocha.core.messages import Order, Reply

# Room for rounding in the test that a subproblem improved, relative to the size of its terms.
_SLACK = 1e-4
# A warm start owes no improvement, but its v is never a thousand times too long.
_ABSURD = 1e6
# Of the single-precision vectors, with room to spare.
_ROUNDING = 1e-6
CONTRADICTION = "its loss and its share of the dual contradict each other, so one is false"


class Known(NamedTuple):
    """What the devices have said so far, as answers × problems (× weights); NaN where nothing."""

    v: Array
    share: Array
    u: Array
    loss: Array


@dataclass(slots=True)
class Answer:
    device: Device
    order: Order
    reply: Reply
    late: bool


def wrong_size(order: Order, reply: Reply, problems: int, trials: int, weights: int) -> str | None:
    """Why the reply cannot be an answer to the order, if it cannot."""
    count = problems if reply.resync else len(order.problems)
    if reply.delta_v.size != count * weights:
        return f"its update had {reply.delta_v.size} values, not {count * weights}"
    worked = 0 if reply.resync else count
    if (
        reply.dual.size != count
        or not reply.loss.size == reply.passes.size == reply.theta.size == worked
        or reply.probe_loss.size != (worked if order.probe.size else 0)
        or reply.validation.size != (trials if worked else 0)
    ):
        return "its update had the wrong number of scores"
    return None


class Batch:
    """Answers to the same problems. Arrays are answers × problems (× weights)."""

    def __init__(self, answers: Sequence[Answer], problems: Sequence[int], weights: int) -> None:
        self.answers = answers
        self.problems = problems
        self.resync = answers[0].reply.resync
        self.delta_v = self._stack(lambda a: a.reply.delta_v).reshape(len(answers), -1, weights)
        self.dual = self._stack(lambda a: a.reply.dual)
        self.loss = self._stack(lambda a: a.reply.loss)
        self.passes = self._stack(lambda a: a.reply.passes)
        self.theta = self._stack(lambda a: a.reply.theta)
        self.validation = self._stack(lambda a: a.reply.validation)
        self.probe_loss = self._stack(lambda a: a.reply.probe_loss)
        self.tau = self._stack(lambda a: a.order.sigma_prime) * self._stack(
            lambda a: a.order.metric
        )
        self.enough = self._stack(lambda a: a.order.enough)
        zero = np.zeros(self.tau.shape[1] * weights, np.float32)
        w = self._stack(lambda a: a.order.w if a.order.w.size else zero)
        self.w = w.reshape(len(answers), -1, weights)

    def _stack(self, part: Callable[[Answer], Any]) -> Array:
        parts = [part(answer) for answer in self.answers]
        return np.concatenate(parts, axis=None, dtype=np.float64).reshape(len(parts), -1)

    def faults(
        self, ceiling: Array, known: Known, ascends: bool, has_dual: bool
    ) -> tuple[dict[int, str], Mask]:
        """Why to reject some answers, by position; and, as answers × problems, where an answer
        contradicts what its device said before, so that either may be the false one.

        `ceiling` bounds each device's loss at w = 0, and so its share of the dual.
        """
        ceiling = ceiling[:, None]
        with np.errstate(all="ignore"):
            length = np.vecdot(self.delta_v, self.delta_v)
            scores = np.hstack(
                [self.loss, self.passes, self.theta, self.validation, self.probe_loss]
            )
            finite: Any = np.isfinite(np.hstack([length, self.dual, scores])).all(axis=1)
            plausible: Any = (scores >= 0).all(axis=1)
            worsened, false, doubted = np.zeros((3, *length.shape), bool)
            if ascends:
                bounded, worsened = self._bounded(length, ceiling, known.share)
                plausible &= (bounded & (self.dual <= ceiling)).all(axis=1)
            if has_dual and not self.resync:
                false, doubted = self._contradictions(known, ceiling)
        sound = finite & plausible & ~false.any(axis=1)
        faults = {}
        for position in np.flatnonzero(~sound | worsened.any(axis=1)).tolist():
            reason = "was implausibly large" if finite[position] else "held NaN or infinity"
            lied = finite[position] and plausible[position]
            faults[position] = CONTRADICTION if lied else f"its update {reason}"
        return faults, (doubted | worsened) & sound[:, None]

    def _bounded(self, length: Array, ceiling: Array, share: Array) -> tuple[Any, Any]:
        """Whether each update is within reason, and whether it made its subproblem worse."""
        reach = np.vecdot(self.w, self.w) / self.tau
        if self.resync:
            # It covers problems that the order did not, and that have a τ of their own.
            tau, reach = self.tau.min(axis=1)[:, None], reach.max(axis=1)[:, None]
            return tau * length <= _ABSURD * (ceiling + reach), np.zeros(length.shape, bool)
        linear, quadratic = np.vecdot(self.w, self.delta_v), self.tau * length
        loss_of_value = linear + quadratic / 2 - (self.dual - share)
        slack = _SLACK * (ceiling + abs(share) + abs(linear) + quadratic)
        # A share that was overstated before explains a loss of up to the ceiling, and no more.
        bounded = np.where(
            np.isnan(share),
            quadratic <= _ABSURD * (ceiling + reach),
            loss_of_value <= ceiling + slack,
        )
        return bounded, loss_of_value > slack

    def _contradictions(self, known: Known, ceiling: Array) -> tuple[Any, Any]:
        """Where an answer contradicts itself, and where it contradicts the device's last one."""
        u, v = self.w + self.tau[:, :, None] * self.delta_v, known.v + self.delta_v
        doubted = _exceeds(self.dual, known.loss, known.u, v, ceiling)
        doubted |= _exceeds(known.share, self.loss, u, known.v, ceiling)
        return _exceeds(self.dual, self.loss, u, v, ceiling), doubted


def _exceeds(share: Array, loss: Array, u: Array, v: Array, ceiling: Array) -> Any:
    """The share of any v is at most the loss at any u, plus u·v: that is Fenchel's inequality."""
    size = np.sqrt(np.vecdot(u, u) * np.vecdot(v, v))
    return share - loss - np.vecdot(u, v) > _ROUNDING * (loss + size + _ROUNDING * ceiling)

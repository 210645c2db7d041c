"""Newton's method on the primal, for problems with many free rows or very bad conditioning.

It keeps a model of its own, centre + tau · X'beta, and offers the dual point that each iterate
implies. A corner in the loss is rounded by tying alpha to an anchor with a spring. Moving the
anchor after each solve (the method of multipliers) leads to the optimum of the true loss.
"""

import math
from collections.abc import Callable

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.attempt import Attempt
from fedmocha.device_agent.solver.design import MATRIX_SPEEDUP, Design, Task
from fedmocha.device_agent.solver.kernels import entries
from fedmocha.device_agent.solver.state import ENTROPY_FLOPS, VISIT_FLOPS

MOST_UNKNOWNS = 2048
"""The largest linear system that is solved whole."""

_MOST_STEPS = 300
_PYTHON_FLOPS = 5e5  # What the kernels would do in the time that a step spends in Python.
_FIRST_ROUNDING, _LAST_ROUNDING = 0.25, 1e-7


def respond(
    loss: Loss, targets: Array, weights: Array, anchor: Array, scores: Array, stiffness: Array
) -> tuple[Array, Array]:
    """Each row's best alpha at these scores, and the rate at which its score lowers it."""
    alpha, rates = np.empty((2, len(targets)))
    entries.respond(loss, targets, weights, anchor, scores, stiffness, alpha, rates)
    return alpha, rates


def expected_flops(design: Design, loss: Loss, free: int) -> float:
    """About what the kernels could do in the time of a solve that starts with so many free rows."""
    if min(free, design.size) > MOST_UNKNOWNS:
        return math.inf
    system = min(_row_system_flops(design, free), _weight_system_flops(design, free))
    step = system / MATRIX_SPEEDUP + _fixed_flops(design, loss) + _PYTHON_FLOPS
    return step * (3 if loss.curvature > 0 else 60)


def _row_system_flops(design: Design, count: int) -> float:
    return design.gram_flops(count) + count**3 if count <= MOST_UNKNOWNS else math.inf


def _weight_system_flops(design: Design, count: int) -> float:
    return (count + design.size) * design.size**2 if design.size <= MOST_UNKNOWNS else math.inf


def _fixed_flops(design: Design, loss: Loss) -> float:
    visit = ENTROPY_FLOPS if loss.entropy else 4 * VISIT_FLOPS
    return 2.5 * design.effect_flops + 4 * visit * design.count


def newton_steps(attempt: Attempt) -> Task[None]:
    """Step until the problem is done, or rounding errors leave no way down."""
    design, loss, tau = attempt.design, attempt.loss, float(attempt.book["tau"])
    targets, weights, alpha, scores, _ = attempt.problem
    anchor, beta, scores = alpha.copy(), alpha.copy(), scores.copy()
    rounding = max(_FIRST_ROUNDING - loss.curvature, 0.0)
    stiffness = np.divide(rounding, weights, out=np.zeros_like(weights), where=weights > 0)

    def respond_at(scores: Array) -> tuple[Array, Array]:
        return respond(loss, targets, weights, anchor, scores, stiffness)

    implied, rates = respond_at(scores)
    for _ in range(_MOST_STEPS):
        direction = yield from _direction(design, tau, implied - beta, rates)
        if direction is None:
            return
        step, shift = direction
        descent = float(shift @ (implied - beta))
        if descent > 0:
            length, implied, rates = _search(respond_at, scores, beta, step, shift, descent)
            beta += length * step
            scores += length * shift
        moves, shifts = design.effect(tau * (implied - alpha)[None])
        attempt.offer(implied, moves[0], shifts[0])
        yield _fixed_flops(design, loss)

        tension = float(stiffness @ (implied - anchor) ** 2)
        negligible = 1e-24 * float(np.abs(implied) @ np.abs(targets))
        if attempt.done or not max(descent, tension) > negligible:
            return
        if descent < 0.2 * tension:
            anchor[:] = implied
            if rounding > _LAST_ROUNDING:
                rounding /= 4
                stiffness /= 4
            implied, rates = respond_at(scores)


def _direction(
    design: Design, tau: float, residual: Array, rates: Array
) -> Task[tuple[Array, Array] | None]:
    """Solve (I + tau·diag(rates)·XX') step = residual, and find how that shifts the scores."""
    # Together, the rows left out have less curvature than the regularizer.
    curved = rates * design.norms > 0.5 / (tau * design.count)
    which = np.flatnonzero(curved)
    by_rows = _row_system_flops(design, len(which))
    by_weights = _weight_system_flops(design, len(which))
    if min(by_rows, by_weights) == math.inf:
        return None
    if by_rows < by_weights:
        system = yield from design.gram(which)
        system.flat[:: len(system) + 1] += 1 / (tau * rates[which])
        step = residual.copy()
        step[which] -= _solve(system, design.effect(residual[None])[1][0, which])
        shift = design.effect(tau * step[None])[1][0]
    else:
        system = yield from design.moment(which, rates)
        system.flat[:: len(system) + 1] += 1 / tau
        shift = design.scores(_solve(system, design.combine(residual[None])[0])[None])[0]
        step = residual - curved * rates * shift
    yield float(len(system) ** 3)
    return step, shift


def _solve(system: Array, right: Array) -> Array:
    # Repeated rows or columns can make the matrix singular as far as float64 can tell.
    system.flat[:: len(system) + 1] *= 1 + 1e-14
    return np.asarray(np.linalg.solve(system, right), np.float64)


def _search(
    respond_at: Callable[[Array], tuple[Array, Array]],
    scores: Array,
    beta: Array,
    step: Array,
    shift: Array,
    descent: float,
) -> tuple[float, Array, Array]:
    """A length at which the primal has nearly stopped falling, and the rows' response there."""
    level, bend, squares = float(shift @ beta), max(float(shift @ step), 0.0), shift * shift
    low, high, length = 0.0, math.inf, 1.0
    for tries_left in reversed(range(40)):
        implied, rates = respond_at(scores + length * shift)
        slope = level + length * bend - float(shift @ implied)
        if abs(slope) <= 0.1 * descent or not tries_left:
            break
        low, high = (low, length) if slope > 0 else (length, high)
        length -= slope / max(bend + float(squares @ rates), 1e-300)
        if not low < length < min(high, 4 * max(low, 1.0)):
            length = min((low + high) / 2, 4 * max(low, 1.0))
    return length, implied, rates

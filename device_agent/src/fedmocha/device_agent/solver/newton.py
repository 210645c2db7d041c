"""Newton's method on the primal, for problems with many free rows or very bad conditioning.

It keeps a model of its own, and offers the dual point that this implies once that is promising.
A corner in the loss is rounded by tying alpha to an anchor with a spring. Moving the anchor after
each solve (the method of multipliers) leads to the optimum of the true loss.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.losses import Loss
from fedmocha.device_agent.solver.attempt import Attempt
from fedmocha.device_agent.solver.design import MATRIX_SPEEDUP, Design, Task
from fedmocha.kernels import compiled
from fedmocha.kernels.state import ENTROPY_FLOPS, VISIT_FLOPS

MOST_UNKNOWNS = 2048
"""The largest linear system that is solved whole."""

_MOST_STEPS = 300
_PYTHON_FLOPS = 5e5  # What the kernels would do in the time that a step spends in Python.
_FIRST_ROUNDING, _LAST_ROUNDING = 0.25, 1e-7
_COLD_ROUNDING = 2.0  # Every row is on so wide a corner, and the first step is least squares.


def respond(
    loss: Loss, targets: Array, weights: Array, anchor: Array, stiffness: Array, scores: Array
) -> tuple[Array, Array]:
    """Each row's best alpha at these scores, and the rate at which its score lowers it."""
    alpha, rates = np.empty(len(targets)), np.empty(len(targets))
    compiled.respond(loss, targets, weights, anchor, scores, stiffness, alpha, rates)
    return alpha, rates


def expected_flops(design: Design, loss: Loss, free: int) -> float:
    """About what the kernels could do in the time of a solve that starts with so many free rows."""
    if min(free, design.size) > MOST_UNKNOWNS:
        return math.inf
    system = min(_row_system_flops(design, free), _weight_system_flops(design, free))
    step = system / MATRIX_SPEEDUP + _fixed_flops(design, loss) + _PYTHON_FLOPS
    return step * (3 if loss.curvature > 0 or design.tall else 60)


def _row_system_flops(design: Design, count: int) -> float:
    return design.gram_flops(count) + count**3 if count <= MOST_UNKNOWNS else math.inf


def _weight_system_flops(design: Design, count: int) -> float:
    return design.moment_flops(count) + design.size**3 if design.size <= MOST_UNKNOWNS else math.inf


def _fixed_flops(design: Design, loss: Loss) -> float:
    visit = ENTROPY_FLOPS if loss.entropy else 4 * VISIT_FLOPS
    return 2.5 * design.effect_flops + 4 * visit * design.count


def newton_steps(attempt: Attempt, guesses: dict[int, Array]) -> Task[None]:
    """Step until the problem is done, or rounding errors leave no way down.

    `guesses` holds the model that each problem last reached, the newest last.
    """
    design, loss, state = attempt.design, attempt.loss, attempt.state
    tau = float(state["tau"])
    targets, weights, alpha, _, _ = attempt.problem
    model, scores, lead = _best_start(attempt, guesses)
    wanted = max(state["gap_tolerance"], state["theta"] * (state["gain"] + state["gap"] - lead))
    guesses.pop(attempt.number, None)
    guesses[attempt.number] = model
    rounding = 0.0
    if loss.curvature < _FIRST_ROUNDING:
        rounding = (_FIRST_ROUNDING if model.any() else _COLD_ROUNDING) - loss.curvature
    stiffness = np.divide(rounding, weights, out=np.zeros(design.count), where=weights > 0)
    anchor = alpha.copy()
    respond_at = partial(respond, loss, targets, weights, anchor, stiffness)
    implied, rates = respond_at(scores)
    summed, v, diff = np.zeros(design.count), np.zeros(design.size), math.inf
    for _ in range(_MOST_STEPS):
        # Under the hinge few rows change, and the others cost nothing.
        summed, v = implied, v + design.combine((implied - summed)[None])[0]
        pull = v - (model - attempt.centre) / tau
        imbalance = tau / 2 * float(pull @ pull)
        negligible = 1e-24 * float(np.abs(implied) @ np.abs(targets))
        settled = not min(diff, imbalance) > negligible
        # The dual point's own model is off by tau·pull, which the losses' curvature magnifies.
        magnified = 1 + tau * float(rates @ design.norms) / min(design.count, design.size)
        if settled or imbalance * magnified < state["gap"]:
            moves, shifts = design.effect(tau * (implied - alpha)[None])
            attempt.offer(implied, moves[0], shifts[0])

        tension = float(stiffness @ (implied - anchor) ** 2)
        if attempt.done or (settled and not tension > negligible):
            return
        if settled or (diff < 0.2 * tension and attempt.gap_at(implied, scores) > wanted):
            anchor[:] = implied
            if rounding > _LAST_ROUNDING:
                rounding /= 4
                stiffness /= 4
            (implied, rates), diff = respond_at(scores), math.inf
            continue

        step = yield from _direction(design, tau, pull, rates)
        if step is None:
            return
        if (diff := float(step @ pull)) > 0:
            shift, bend = design.scores(step[None])[0], float(step @ step) / tau
            length, implied, rates = _search(respond_at, scores, shift, implied, diff, bend)
            model += length * step
            scores += length * shift
        yield _fixed_flops(design, loss)


def _best_start(attempt: Attempt, guesses: dict[int, Array]) -> tuple[Array, Array, float]:
    """A model, its scores, and how much better it is than the one that alpha implies.

    With many rows the optimum hardly depends on tau or the centre, while the model that alpha
    implies swings with both. So an earlier answer, even to another problem, may be far nearer.
    """
    design, centre, tau = attempt.design, attempt.centre, attempt.state["tau"]
    own = centre + tau * design.combine(attempt.problem.alpha[None])[0]
    earlier = sorted({attempt.number, *list(guesses)[-1:]} & guesses.keys())
    models = np.array([own, np.zeros(design.size), *(guesses[number] for number in earlier)])
    scores = design.scores(models)
    values = ((models - centre) ** 2).sum(axis=1) / (2 * tau) + list(map(attempt.losses, scores))
    best = values.argmin()
    return models[best].copy(), scores[best].copy(), values[0] - values[best]


def _direction(design: Design, tau: float, pull: Array, rates: Array) -> Task[Array | None]:
    """Solve (I/tau + X'·diag(rates)·X) step = pull."""
    # Together, the rows left out have less curvature than the regularizer.
    which = np.flatnonzero(rates * design.norms > 0.5 / (tau * design.count))
    by_rows = _row_system_flops(design, len(which))
    by_weights = _weight_system_flops(design, len(which))
    if min(by_rows, by_weights) == math.inf:
        return None
    # The system in the weights is the more accurate, as the columns' scales do not harm it.
    if by_rows + _PYTHON_FLOPS < by_weights:
        system = yield from design.gram(which)
        system.flat[:: len(system) + 1] += 1 / (tau * rates[which])
        resistance = np.zeros((1, design.count))
        resistance[0, which] = _solve(system, design.scores(pull[None])[0, which])
        step: Array = tau * (pull - design.combine(resistance)[0])
    else:
        system = yield from design.moment(which, rates)
        system.flat[:: len(system) + 1] += 1 / tau
        step = _solve(system, pull)
    yield float(len(system) ** 3)
    return step


def _solve(system: Array, right: Array) -> Array:
    # Repeated rows or columns can make the matrix singular as far as float64 can tell.
    system.flat[:: len(system) + 1] *= 1 + 1e-14
    return np.asarray(np.linalg.solve(system, right), np.float64)


def _search(
    respond_at: Callable[[Array], tuple[Array, Array]],
    scores: Array,
    shift: Array,
    implied: Array,
    diff: float,
    bend: float,
) -> tuple[float, Array, Array]:
    """A length at which the primal has nearly stopped falling, and the rows' response there."""
    level = float(shift @ implied) - diff
    low, high, length = 0.0, math.inf, 1.0
    for tries_left in reversed(range(40)):
        implied, rates = respond_at(scores + length * shift)
        slope = level + length * bend - float(shift @ implied)
        if abs(slope) <= 0.1 * diff or not tries_left:
            break
        low, high = (low, length) if slope > 0 else (length, high)
        length -= slope / max(bend + float(np.einsum("i,i,i", shift, shift, rates)), 1e-300)
        if not low < length < min(high, 4 * max(low, 1.0)):
            length = min((low + high) / 2, 4 * max(low, 1.0))
    return length, implied, rates

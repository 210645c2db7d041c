"""One row's terms of the primal and the dual. y is its target and c > 0 its weight."""

from cython import bint, cfunc, exceptval, inline, nogil
from cython.cimports.libc.math import exp, log, log1p

from fedmocha.kernels.source.structs import Loss


@inline
@cfunc
@nogil
@exceptval(check=False)
def clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@inline
@cfunc
@nogil
@exceptval(check=False)
def bounds(loss: Loss, y: float, c: float) -> tuple[float, float]:
    """The interval that the row's dual variable lives in."""
    if loss.margin and y < 0:
        return -c * loss.high, -c * loss.low
    return c * loss.low, c * loss.high


@inline
@cfunc
@nogil
@exceptval(check=False)
def conjugate(loss: Loss, y: float, c: float, alpha: float) -> float:
    """(c·loss)*(−alpha)."""
    if not loss.entropy:
        return alpha * (0.5 * loss.curvature * alpha / c - y)
    share = y * alpha / c
    if share <= 0 or share >= 1:
        return 0.0
    return c * (share * log(share) + (1 - share) * log1p(-share))


@cfunc
@nogil
@exceptval(check=False)
def _logistic_share(margin: float, share: float, stiffness: float) -> float:
    """The b in [0, 1] for which logit(b) + margin + stiffness·(b − share) is zero."""
    # Mirror the equation so that b ≤ ½. It is then convex in t = logit(b), and Newton's steps
    # fall to the root from any point on its right.
    level = stiffness * share - margin
    mirrored: bint = level > 0.5 * stiffness
    if mirrored:
        level = stiffness - level
    t = level if level < 0 else 0.0
    if stiffness > 2:
        # stiffness·b = level − t, which is small beside a large stiffness.
        most = ((level if level > 0 else 0.0) + log(stiffness)) / stiffness
        if most < 0.5:
            t = min(log(most / (1 - most)), t)
    b = 0.5
    for _ in range(50):
        odds = exp(t)
        b = odds / (1 + odds)
        step = (t + stiffness * b - level) / (1 + stiffness * b * (1 - b))
        t -= step
        if -1e-5 < step < 1e-5:
            b -= step * b * (1 - b)
            break
    return 1 - b if mirrored else b


@inline
@cfunc
@nogil
@exceptval(check=False)
def best_alpha(
    loss: Loss, y: float, c: float, alpha: float, score: float, stiffness: float
) -> float:
    """The a that minimises conjugate(a) + score·a + stiffness/2 · (a − alpha)²."""
    if loss.entropy:
        return y * c * _logistic_share(y * score, y * alpha / c, stiffness * c)
    low, high = bounds(loss, y, c)
    softness = loss.curvature / c
    pull = y - score - softness * alpha
    # With no curvature at all the quotient is infinite, and lands on a bound.
    return alpha if pull == 0 else clip(alpha + pull / (softness + stiffness), low, high)


@inline
@cfunc
@nogil
@exceptval(check=False)
def loss_value(loss: Loss, y: float, c: float, score: float) -> float:
    """c·loss(score, y)."""
    if loss.entropy:
        margin = y * score
        if margin > 0:
            return c * log1p(exp(-margin))
        return c * (log1p(exp(margin)) - margin)
    if y == score:
        return 0.0
    low, high = bounds(loss, y, 1.0)
    b = clip((y - score) / loss.curvature, low, high)
    return c * b * (y - score - 0.5 * loss.curvature * b)


@inline
@cfunc
@nogil
@exceptval(check=False)
def decrease(loss: Loss, y: float, c: float, old: float, new: float, score: float) -> float:
    """How far conjugate(a) + score·a falls from a = old to a = new."""
    if loss.entropy:
        return conjugate(loss, y, c, old) - conjugate(loss, y, c, new) - score * (new - old)
    return (new - old) * (y - score - 0.5 * loss.curvature * (new + old) / c)

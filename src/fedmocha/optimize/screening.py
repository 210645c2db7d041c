"""A round's questions and answers as arrays, and the checks that keep a bad answer harmless."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fedmocha.core.arrays import Array, Floats, Indices, Mask

# Room for rounding in the test that a subproblem improved, relative to the size of its terms.
_SLACK = 1e-4
# A warm start owes no improvement, but its v is never a thousand times too long.
_ABSURD = 1e6
# The relative error of single-precision vectors, with room to spare.
_ROUNDING = 1e-6
CONTRADICTION = "its loss and its share of the dual contradict each other, so one is false"


@dataclass(frozen=True)
class Queries:
    """Lower Σ loss*(−α) + w·Δv + τ/2·‖Δv‖². Arrays are rows × problems (× weights)."""

    rows: Indices
    problems: tuple[int, ...]
    w: Floats
    sigma_prime: Floats
    metric: Floats
    gap_tolerance: Floats
    """A local duality gap so small that more work is wasted."""

    @property
    def tau(self) -> Array:
        return self.sigma_prime.astype(np.float64, copy=False) * self.metric


@dataclass(frozen=True)
class Updates:
    """The answers. Both w and Δv are as they arrived, so a codec may round either."""

    asked: Queries
    delta_v: Array
    share: Array
    """Each row's share of the dual value: −Σ loss*(−α)."""
    loss: Array
    """Each row's loss at u = w + τ·Δv."""
    passes: Array | float = 1.0
    theta: Array | float = 0.0
    ceiling: Array | None = None
    """For each row, a bound on its loss at w = 0. With it, updates out of range are rejected."""
    consensus_loss: Array | None = None
    """The loss at the present consensus model; NaN for rows that scored another, or none."""
    residual: Array | float = 0.0
    """The length of what a codec has left out of each row's v, for now."""


class Rejections(NamedTuple):
    """The updates that were turned down, by their positions."""

    reasons: dict[int, str]
    doubted: Mask
    """Rows × problems: it contradicts what the row said before, so that either may be false."""


class Known(NamedTuple):
    """What the rows have said so far; NaN where nothing."""

    share: Array
    loss: Array
    residual: Array


class Products(NamedTuple):
    """Dot products of each row's w, Δv (`d`), u and v, and the u and v before (`p` and `q`)."""

    dd: Array
    wd: Array
    ww: Array
    uu: Array
    uv: Array
    vv: Array
    pp: Array
    pv: Array
    qq: Array
    uq: Array


class Move(NamedTuple):
    """Where one problem's updates lead."""

    u: Array
    v: Array
    products: Products

    @classmethod
    def of(cls, w: Floats, tau: Array, d: Array, p: Array, q: Array) -> Self:
        with np.errstate(all="ignore"):
            u, v, w = d * tau[:, None], q + d, w.astype(np.float64, copy=False)
            u += w
            pairs = (d, d), (w, d), (w, w), (u, u), (u, v), (v, v), (p, p), (p, v), (q, q), (u, q)
            return cls(u, v, Products(*(np.vecdot(*pair) for pair in pairs)))


def screen(
    updates: Updates, known: Known, of: Products, *, ascends: bool, has_dual: bool
) -> Rejections:
    tau, share, loss, residual = updates.asked.tau, updates.share, updates.loss, updates.residual
    ceiling = np.zeros((1, 1)) if updates.ceiling is None else updates.ceiling[:, None]

    def exceeds(share: Array, loss: Array, uu: Array, uv: Array, vv: Array, rest: Any) -> Any:
        """The share of any v is at most the loss at any u, plus u·v: Fenchel's inequality."""
        slack = _ROUNDING * (loss + np.sqrt(uu) * np.sqrt(vv) + _ROUNDING * ceiling)
        return share - loss - uv > slack + np.sqrt(uu) * rest

    with np.errstate(all="ignore"):
        finite: Any = np.isfinite(of.dd + of.uu + share + loss + residual).all(axis=1)
        plausible: Any = ((loss >= 0) & (residual >= 0)).all(axis=1)
        worsened, false, doubted = np.zeros((3, *tau.shape), bool)
        if ascends and updates.ceiling is not None:
            quadratic = tau * of.dd
            worse_by = of.wd + quadratic / 2 - (share - known.share)
            slack = _SLACK * (ceiling + abs(known.share) + abs(of.wd) + quadratic)
            # It is the unrounded v that improved, from the unrounded one before.
            slack += np.sqrt(of.uu) * residual + np.sqrt(of.ww) * known.residual
            slack += tau * known.residual**2
            # A share that was overstated before explains up to the ceiling, and no more.
            bounded = np.where(
                np.isnan(known.share),
                quadratic <= _ABSURD * (ceiling + of.ww / tau),
                worse_by <= ceiling + slack,
            )
            plausible &= (bounded & (share <= ceiling)).all(axis=1)
            worsened = worse_by > slack
        if has_dual:
            # A v that has fallen to zero is still off by the rounding of the Δv that took it there.
            false = exceeds(share, loss, of.uu, of.uv, of.vv + of.dd, residual)
            doubted = exceeds(share, known.loss, of.pp, of.pv, of.vv + of.dd, residual)
            before = exceeds(known.share, loss, of.uu, of.uq, of.qq, known.residual)
            doubted |= before & (known.share != 0)
    sound = finite & plausible & ~false.any(axis=1)
    reasons = {
        position: CONTRADICTION
        if finite[position] and plausible[position]
        else fault(finite[position])
        for position in np.flatnonzero(~sound | worsened.any(axis=1)).tolist()
    }
    return Rejections(reasons, (doubted | worsened) & sound[:, None])


def fault(finite: bool) -> str:
    return f"its update {'was implausibly large' if finite else 'held NaN or infinity'}"


def screen_whole(v: Array, asked: Queries, ceiling: float) -> str | None:
    """What is wrong with one row's whole v, which covers problems that have a τ of their own."""
    with np.errstate(all="ignore"):
        length, reach = np.vecdot(v, v), (np.vecdot(asked.w, asked.w) / asked.tau).max()
        bounded = (asked.tau.min() * length <= _ABSURD * (ceiling + reach)).all()
    return None if bounded else fault(bool(np.isfinite(length).all()))

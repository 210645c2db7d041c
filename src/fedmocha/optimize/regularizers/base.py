"""What the coordinator's steps ask of a regularizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from fedmocha.core.arrays import Array
from fedmocha.core.job import Penalty
from fedmocha.core.relationships import Relationships
from fedmocha.optimize.regularizers.metric import Metric


class Regularizer(ABC):
    """R(W) for one problem. Where Ω is learned and R is convex, R is the least over all Ω."""

    alternates = False
    """`value`, `conjugate` and `prox` hold for the current Ω only, so `refit` changes them."""
    settled = True
    """The last `refit` of an alternating regularizer gained next to nothing."""
    intercepts = slice(-1, None)
    """The columns of W that are intercepts: the last of each class."""

    def __init__(self, penalty: Penalty, names: Sequence[str], weights: int) -> None:
        assert penalty.lam is not None, "lam is chosen before a regularizer is made"
        self.names = tuple(names)
        self.lam = penalty.lam
        self.ridge = penalty.lam / 100 if penalty.ridge is None else penalty.ridge

    @property
    def modulus(self) -> float:
        """R(W) is at least this times ‖W‖², and is quadratic along every ray. 0 if it is not."""
        return 0.0 if self.alternates else self.ridge

    @abstractmethod
    def value(self, w: Array) -> float: ...

    @abstractmethod
    def conjugate(self, v: Array) -> float:
        """R*(V). Where it is inexact it errs upwards, so that the dual stays a bound."""

    @abstractmethod
    def prox(self, s: Array, tau: float) -> Array:
        """The W that minimises τ · R(W) + ½‖W − S‖²."""

    @abstractmethod
    def metric(self) -> Metric:
        """The paper's M for the current Ω: tr(WᵀAW) has M = (2A)⁻¹."""

    @abstractmethod
    def relationships(self, w: Array) -> Relationships:
        """The Ω that goes with these models."""

    def first_step(self, weights: int) -> float:
        """What M_tt is likely to be once Ω is learned, which is where splitting's τ starts."""
        return float(self.metric().diagonal().mean())

    def gradient(self, v: Array) -> Array:
        """The paper's w(α): the gradient of R* at V, for the current Ω."""
        return self.metric().apply(v)

    def refit(self, w: Array, v: Array | None = None, tol: float = 1e-3) -> None:  # noqa: B027
        """The paper's update of Ω, where it is learned. `v` tells how far W is from its best, and a
        gain below the share `tol` leaves it `settled`."""

    def state(self) -> dict[str, Array]:
        """Whatever `refit` has changed."""
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:  # noqa: B027
        """Take up the `state` of a regularizer over the same tasks."""

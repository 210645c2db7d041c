"""The device's solver for the softmax, whose classes make one problem.

A row's dual variables are α = c·(y − p), for its class y and some probabilities p, and its share of
the dual is c times their entropy. Where coordinate steps are slow, Newton's method with conjugate
gradients minimises the primal, and α is taken from its probabilities if that is an improvement.

Arrays here are problems × classes × rows (or weights). To the outside the last two are one axis.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.losses import Loss, log_softmax
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver import Progress, Solver
from fedmocha.device_agent.solver.design import Design, Task
from fedmocha.preprocessing.rows import Rows

_MOST_SWEEPS = 200
_CALLS_BETWEEN_SWEEPS = 7  # Once they have failed.
_MOST_DIAGONALISED = 1024
_LEADING = 128
_MOST_CELLS_COPIED = 2**24
_BATCH_CELLS = 2**16  # Problems are solved together, as many as fit in the processor's cache.
_MOST_STEPS, _MOST_INNER_STEPS = 50, 200
_FORCING = 0.03  # What a Newton step may leave of the gradient.
# Beyond this stiffness, vectors in single precision lose the regularizer. Products with the rows
# keep it up to the square of that.
_MOST_ROUGH_STIFFNESS = 1e5
_CELL_FLOPS = 20
_TINY = 1e-300


def _dots(left: Array, right: Array) -> Any:
    """One a problem, shaped to multiply its arrays."""
    return np.vecdot(left.reshape(len(left), -1), right.reshape(len(left), -1))[:, None, None]


def _leading_directions(matrix: Any) -> tuple[Array, Any]:
    """XᵀX's largest eigenvalues, the least of them twice, and their vectors, by a random sketch."""
    sketch = np.random.default_rng(0).standard_normal((len(matrix), _LEADING), matrix.dtype)
    sketch = matrix.T @ (matrix @ np.linalg.qr(matrix.T @ sketch)[0])
    basis = np.linalg.qr(sketch.astype(np.float64))[0]
    inner = (matrix @ basis.astype(matrix.dtype)).astype(np.float64)
    squares, turn = np.linalg.eigh(inner.T @ inner)
    return np.maximum(np.append(squares, squares[0]), 0), basis @ turn


def _is_tall(design: Design) -> bool:
    """Whether Newton's method is the quicker from the start. Its steps suffer more from width."""
    return design.count > design.size * max(10, design.size / 4)


def _finished(task: Task[Array]) -> Any:
    try:
        while True:
            next(task)
    except StopIteration as end:
        return end.value


class _Coordinates:
    """Orthonormal coordinates for the weights. Where it is affordable they make XᵀX diagonal, which
    is most of a good preconditioner, and are no more than the rows."""

    def __init__(self, rows: Rows, design: Design) -> None:
        self._rows, self._basis = rows, None
        self._leading: Any = None
        """Otherwise, of dense rows: the directions that `squares` but for its last is of."""
        count, size = rows.matrix.shape
        if count <= min(size, _MOST_DIAGONALISED * (1 if rows.sparse else 2)):
            squares, basis = np.linalg.eigh(_finished(design.gram(np.arange(count))))
            self.squares: Array = np.maximum(squares, 0)
            self._rows = Rows(np.ascontiguousarray(basis * np.sqrt(self.squares)))
        elif size <= _MOST_DIAGONALISED:
            step = max(_BATCH_CELLS // size, 256)
            blocks = (rows.dense(slice(i, i + step)) for i in range(0, count, step))
            squares, self._basis = np.linalg.eigh(sum(block.T @ block for block in blocks))
            self.squares = np.maximum(squares, 0)
            if count * size <= _MOST_CELLS_COPIED and not rows.sparse:
                self._rows, self._basis = Rows(rows.dense(slice(None)) @ self._basis), None
        elif rows.sparse:
            self.squares = np.asarray(rows.matrix.power(2).sum(axis=0), np.float64)
        else:
            self.squares, self._leading = _leading_directions(rows.matrix)
        matrix = self._rows.matrix
        self.flops = 2.0 * (matrix.nnz if self._rows.sparse else matrix.size) + _CELL_FLOPS * count
        """Of one product with one class's vector."""
        # A Newton step need not be exact, and single precision makes it twice as quick.
        as_given = self._rows is rows and (self._leading is None or matrix.dtype != np.float32)
        self._singles: Any = None if as_given else matrix.astype(np.float32, copy=False)
        self.rough: Any = np.float64 if self._singles is None else np.float32

    def inverse(self, scale: Array, floor: Any, dtype: Any) -> Callable[[Array], Array]:
        """About that of scale·XᵀX + floor."""
        gains, leading = (1 / (scale * self.squares + floor)).astype(dtype), self._leading
        if leading is None:
            return lambda z: gains * z
        rest, more = gains[..., -1:], gains[..., :-1] - gains[..., -1:]
        leading = leading.astype(dtype, copy=False)

        def apply(z: Array) -> Array:
            along = (z.reshape(-1, z.shape[2]) @ leading).reshape(more.shape) * more
            return np.asarray(
                rest * z + (along.reshape(-1, more.shape[2]) @ leading.T).reshape(z.shape)
            )

        return apply

    def scores(self, z: Array) -> Array:
        flat = z.reshape(-1, z.shape[2])
        flat = flat if self._basis is None else flat @ self._basis.T
        flat = self._rows.scores(flat) if z.dtype == np.float64 else flat @ self._singles.T
        return flat.reshape(*z.shape[:2], -1)

    def combine(self, alpha: Array) -> Array:
        flat = alpha.reshape(-1, alpha.shape[2])
        flat = self._rows.combine(flat) if alpha.dtype == np.float64 else flat @ self._singles
        return (flat if self._basis is None else flat @ self._basis).reshape(*alpha.shape[:2], -1)


class SoftmaxSolver(Solver):
    """Coordinate steps go first, unless rows far outnumber weights. Newton's method finishes."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self._rows, self._unswept_calls = rows, 0

    @cached_property
    def _coordinates(self) -> _Coordinates:
        return _Coordinates(self._rows, self._design)

    def pose(self, loss: Loss, targets: Array, weights: Array) -> None:
        """Each problem has the ±1 `targets` of every class, and the rows' `weights` as often."""
        super().pose(loss, targets, weights)
        count, self._unswept_calls = self._design.count, 0
        self._members = (targets[0].reshape(-1, count) > 0).astype(np.float64)
        self._row_weights = np.ascontiguousarray(weights[:, None, :count])

    def _shaped(self, flat: Array) -> Array:
        return flat.reshape(len(flat), len(self._members), -1)

    def losses(self, problems: tuple[int, ...], scores: Array) -> Array:
        logs = log_softmax(self._shaped(scores), axis=1)
        return np.asarray(-_dots(self._row_weights[list(problems)] * self._members, logs).ravel())

    def duals(self, problems: tuple[int, ...], alpha: Array) -> Array:
        weights = self._row_weights[list(problems)]
        chances = _chances(self._members, weights, self._shaped(alpha[list(problems)]))
        return np.asarray(_entropy(weights, chances).ravel())

    def make_feasible(self, alpha: Array) -> None:
        others = np.maximum(-self._shaped(alpha), 0) * (1 - self._members)
        total = others.sum(axis=1, keepdims=True)
        others *= np.minimum(self._row_weights / np.maximum(total, _TINY), 1)
        alpha[:] = (self._members * others.sum(axis=1, keepdims=True) - others).reshape(alpha.shape)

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
        count, design = len(problems), self._design
        passes, bounds, left = np.zeros(count), np.ones(count), np.arange(count)
        self._unswept_calls -= 1
        if self._unswept_calls < 0 and not _is_tall(design):
            limits: Any = {"theta": theta, "gap_tolerance": gap_tolerance, "meter": meter}
            most = min(max_passes, _MOST_SWEEPS)
            swept = super().improve(
                alpha, problems, centre, tau, max_passes=most, seed=seed, **limits
            )
            passes, bounds = swept.passes, swept.theta
            left = np.flatnonzero(passes > _MOST_SWEEPS - 0.5)
            if not (len(left) and swept.solved and max_passes > most):
                return swept
            self._unswept_calls = _CALLS_BETWEEN_SWEEPS * (2 * len(left) > count)
        size, solved = max(_BATCH_CELLS // self._members.size, 1), True
        # Whoever goes last may be cut short, so the order changes from call to call.
        for start in np.roll(np.arange(0, len(left), size), seed).tolist():
            span = left[start : start + size]
            chosen, offsets = np.take(problems, span), self._shaped(self.scores(centre[span]))
            posed = self._members, self._row_weights[chosen], offsets, tau[span]
            batch = _Lockstep(self._coordinates, *posed, meter)
            best = batch.solve(
                self._shaped(alpha[chosen]),
                min(theta / max(bounds[span].max(), theta), 0.5),
                gap_tolerance[span],
                max_passes - passes[span].max(),
            )
            alpha[chosen], solved = best.reshape(len(chosen), -1), solved and batch.in_time
            passes[span] += batch.passes
            bounds[span] *= batch.theta
        v = self.combine(alpha[list(problems)])
        return Progress(v, passes, bounds, solved, self.scores(centre + tau[:, None] * v))


def _chances(members: Array, weights: Array, alpha: Array) -> Array:
    return np.asarray(np.maximum(members - alpha / np.maximum(weights, _TINY), _TINY))


def _entropy(weights: Array, chances: Array) -> Any:
    return -_dots(weights * chances, np.log(chances))


class _Lockstep:
    """Problems that take their steps together. Each minimises loss(offset + Z·z) + ‖z‖²/2τ."""

    def __init__(
        self,
        space: _Coordinates,
        members: Array,
        weights: Array,
        offsets: Array,
        tau: Array,
        meter: Meter,
    ) -> None:
        self._space, self._members, self._weights, self._offsets = space, members, weights, offsets
        self._tau, self._meter, self._labels = tau[:, None, None], meter, weights * members
        self.passes, self.theta, self.in_time = 0.0, np.ones(len(tau)), True

    def solve(self, alpha: Array, theta: float, tolerance: Array, max_passes: float) -> Array:
        space, tau, weights = self._space, self._tau, self._weights
        self._max_passes = max_passes
        chances = _chances(self._members, weights, alpha)
        pulled = space.combine(alpha)
        first = dual = self._dual(alpha, pulled, _entropy(weights, chances))
        z = tau * pulled
        scores = self._offsets + space.scores(z)
        value, logs = self._primal(z, scores)
        gap = value - dual
        z, scores, value, logs = self._best_start(z, scores, value, logs, chances, alpha)
        for _ in range(_MOST_STEPS):
            chances = np.exp(logs)
            implied = self._labels - weights * chances
            pulled = space.combine(implied)
            reached = self._dual(implied, pulled, -_dots(weights * chances, logs))
            wanted = np.maximum(theta * (reached - first), tolerance[:, None, None])
            # The gap that counts is at α's own model, and is far wider than the one at z.
            if ((value - reached <= wanted) & (gap > wanted)).any() and (
                better := reached > dual
            ).any():
                own = self._primal(tau * pulled, self._offsets + space.scores(tau * pulled))[0]
                better &= own - reached < gap
                alpha, dual = np.where(better, implied, alpha), np.where(better, reached, dual)
                gap = np.where(better, own - reached, gap)
            wanted = np.maximum(theta * (dual - first + gap), tolerance[:, None, None])
            if (gap <= wanted + 1e-13 * abs(dual)).all() or not self._may_go_on():
                break
            gradient = np.where(gap > wanted, z / tau - pulled, 0)
            moved = self._line_search(
                z, scores, value, gradient, self._direction(gradient, chances)
            )
            if moved is None:
                break
            z, scores, value, logs = moved
        if (unfinished := (gap > wanted) & (dual <= first)).any():
            alpha, dual = self._salvage(
                alpha, dual, self._labels - weights * np.exp(logs), unfinished
            )
            gap = np.where(unfinished, value - dual, gap)
        gap = np.maximum(gap, 0)
        self.theta = (gap / np.maximum(gap + dual - first, _TINY)).ravel()
        return alpha

    def _may_go_on(self) -> bool:
        self.passes += 1
        self._meter.spend(2 * self._space.flops * self._labels.shape[0] * self._labels.shape[1])
        self.in_time = self._meter.grant() > 0
        return self.in_time and self.passes < self._max_passes

    def _primal(self, z: Array, scores: Array) -> tuple[Array, Array]:
        logs = log_softmax(scores, axis=1)
        return _dots(z, z) / (2 * self._tau) - _dots(self._labels, logs), logs

    def _dual(self, alpha: Array, pulled: Array, entropy: Array) -> Array:
        return np.asarray(
            entropy - _dots(alpha, self._offsets) - self._tau / 2 * _dots(pulled, pulled)
        )

    def _best_start(
        self, z: Array, scores: Array, value: Array, logs: Array, chances: Array, alpha: Array
    ) -> tuple[Array, Array, Array, Array]:
        """α's own model swings with the centre, and the optimum hardly does. So the model that has
        α's probabilities, or else no opinion at all, may be far nearer."""
        used = self._weights > 0
        earlier = np.log(chances) * alpha.any(axis=1, keepdims=True)
        miss = (earlier - scores) * used
        miss -= miss.mean(axis=1, keepdims=True)
        typical = 0.1 * self._weights.max(axis=2, keepdims=True)
        inverse = self._space.inverse(typical * np.ones((len(z[0]), 1)), 1 / self._tau, np.float64)
        other = z + typical * inverse(self._space.combine(miss))
        other_scores = self._offsets + self._space.scores(other)
        other_value, other_logs = self._primal(other, other_scores)
        better = other_value < value
        pairs = ((other, z), (other_scores, scores), (other_value, value), (other_logs, logs))
        z, scores, value, logs = (np.where(better, *pair) for pair in pairs)
        return z, scores, value, logs

    def _direction(self, gradient: Array, chances: Array) -> Array:
        """Newton's, by preconditioned conjugate gradients."""
        space = self._space
        stiffness = (self._tau * self._weights).max() * space.squares.max()
        rough, product = (
            space.rough if stiffness < _MOST_ROUGH_STIFFNESS**power else np.float64
            for power in (1, 2)
        )
        # In units of τ and of the gradient's length, so that nothing underflows.
        unit = np.sqrt(np.maximum(_dots(gradient, gradient), _TINY))
        typical = (self._weights * chances * (1 - chances)).mean(axis=2, keepdims=True)
        precondition = space.inverse(self._tau * typical, 1.0, rough)
        chances = np.maximum(chances, 1e-15).astype(rough)
        weighed = (self._tau * self._weights).astype(rough) * chances
        step, residual = np.zeros(gradient.shape, rough), (-gradient / unit).astype(rough)
        search = precondition(residual)
        size = _dots(residual, search)
        enough = _FORCING**2 * size
        for _ in range(_MOST_INNER_STEPS):
            shift = space.scores(search.astype(product, copy=False)).astype(rough, copy=False)
            shift -= np.einsum("pkn,pkn->pn", chances, shift)[:, None]
            shift *= weighed
            bent = space.combine(shift.astype(product, copy=False)) + search
            length = size / np.maximum(_dots(search, bent), 1e-30)
            step += length * search
            residual -= length * bent
            scaled = precondition(residual)
            before, size = size, _dots(residual, scaled)
            if (size <= enough).all() or not self._may_go_on():
                break
            search = scaled + size / np.maximum(before, 1e-30) * search
        return np.asarray(step * (unit * self._tau))

    def _line_search(
        self, z: Array, scores: Array, value: Array, gradient: Array, step: Array
    ) -> tuple[Array, Array, Array, Array] | None:
        shift, slope, length = self._space.scores(step), _dots(gradient, step), np.ones(value.shape)
        if not (slope < 0).any():
            return None
        for _ in range(30):
            moved, moved_scores = z + length * step, scores + length * shift
            lower, logs = self._primal(moved, moved_scores)
            too_far = ~(lower <= value + 0.1 * length * slope + 1e-14 * abs(value))
            if not too_far.any():
                return moved, moved_scores, lower, logs
            length = np.where(too_far, length / 3, length)
        return None

    def _salvage(
        self, alpha: Array, dual: Array, implied: Array, wanted: Mask
    ) -> tuple[Array, Array]:
        """With no time to finish, go as far towards `implied` as is an improvement."""
        start, change = self._space.combine(alpha), self._space.combine(implied - alpha)
        best, origin = alpha, alpha
        for share in 4.0 ** -np.arange(10):
            point = origin + share * (implied - origin)
            entropy = _entropy(self._weights, _chances(self._members, self._weights, point))
            reached = self._dual(point, start + share * change, entropy)
            better = wanted & (reached > dual)
            best, dual = np.where(better, point, best), np.where(better, reached, dual)
        return best, dual

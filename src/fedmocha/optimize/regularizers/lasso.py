"""The two ℓ₁-penalised problems that the graphical regularizer solves."""

import math

import numpy as np

from fedmocha.core.arrays import Array

_MOST_ITERATIONS = 2_000
_LASSO_TOLERANCE = 1e-9
_PRECISION_TOLERANCE = 1e-6


def _soft(values: Array, threshold: Array) -> Array:
    return values - np.clip(values, -threshold, threshold)


def lasso(hessian: Array, linear: Array, l1: float, start: Array) -> Array:
    """Minimise ½ tr(WᵀHW) − ⟨linear, W⟩ + l1 · ‖W‖₁, by accelerated proximal steps."""
    steps = 1 / np.abs(hessian).sum(axis=1, keepdims=True)
    w = ahead = start
    run = 0
    for _ in range(_MOST_ITERATIONS):
        new = _soft(ahead - steps * (hessian @ ahead - linear), steps * l1)
        step, moved, w = new - ahead, new - w, new
        if np.vdot(step, step) <= _LASSO_TOLERANCE**2 * np.vdot(w, w):
            break
        # Momentum starts again whenever it points uphill.
        run = run + 1 if np.vdot(step / steps, moved) > 0 else 0
        ahead = w + run / (run + 3) * moved
    return w


def precision_cost(omega: Array, scatter: Array, penalty: float) -> float:
    """tr(scatter · Ω) − log det Ω + penalty · ‖Ω‖₁, which is infinite unless Ω ≻ 0."""
    eigenvalues = np.linalg.eigvalsh(omega)
    if eigenvalues[0] <= 0:
        return math.inf
    fit = np.vdot(scatter, omega) - np.log(eigenvalues).sum()
    return float(fit + penalty * np.abs(omega).sum())


def graphical_lasso(scatter: Array, penalty: float, start: Array) -> Array:
    """Minimise `precision_cost` by ADMM, which splits the determinant from the ℓ₁ norm."""
    # Ω's diagonal is positive, so its penalty is linear. Correlations condition the rest well.
    scatter = scatter + penalty * np.eye(len(scatter))
    spread = np.sqrt(scatter.diagonal())
    scale = np.outer(spread, spread)
    scatter, limits = scatter / scale, penalty / scale
    np.fill_diagonal(limits, 0)
    sparse = start * scale
    multiplier = np.clip(np.linalg.inv(sparse) - scatter, -limits, limits)
    weight = min(1.0, float(np.mean(penalty / scale)))
    for iteration in range(_MOST_ITERATIONS):
        values, basis = np.linalg.eigh(weight * sparse - multiplier - scatter)
        values = (values + np.sqrt(values**2 + 4 * weight)) / (2 * weight)
        root = basis * np.sqrt(values)
        smooth = root @ root.T
        target = 1.6 * smooth - 0.6 * sparse + multiplier / weight
        before, sparse = sparse, _soft(target, limits / weight)
        multiplier = weight * (target - sparse)
        apart = np.linalg.norm(smooth - sparse) / np.linalg.norm(values)
        moved = weight * np.linalg.norm(sparse - before) / np.linalg.norm(1 / values)
        if max(apart, moved) <= _PRECISION_TOLERANCE:
            break
        if iteration % 5 == 4 and max(apart, moved) > 3 * min(apart, moved):
            weight *= 2 if apart > moved else 0.5
    return np.asarray((sparse + sparse.T) / (2 * scale))

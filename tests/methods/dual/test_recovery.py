"""Learned relationships find the structure that a fleet was made with."""

from itertools import pairwise

import cvxpy as cp
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, f1_score

from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.objectives import fleet_loss, minimum, quadratic
from support.planted import fleet_of, random_fleet


@pytest.mark.parametrize("seed", range(3))
def test_clustered_recovers_planted_clusters(seed):
    rng = np.random.default_rng(seed)
    clusters = np.arange(30) % 3
    models = rng.normal(size=(3, 21))[clusters] + 0.3 * rng.normal(size=(30, 21))
    job = Job(loss="hinge", regularizer="clustered", clusters=3, lam=0.002, scale="none")
    found = simulate(fleet_of(models, 40, "hinge", seed), job).model().relationships.embedding()
    labels = KMeans(3, n_init=5, random_state=0).fit_predict(found)
    assert adjusted_rand_score(clusters, labels) >= 0.9


@pytest.mark.parametrize(("seed", "scaling"), [(0, 1.0), (1, 1.0), (2, 100.0)])
def test_graphical_recovers_a_planted_precision_with_its_default_penalty(seed, scaling):
    rng = np.random.default_rng(seed)
    devices, weights = 12, 100
    precision = np.eye(devices)
    for one, other in pairwise(rng.permutation(devices)):
        precision[one, other] = precision[other, one] = rng.choice([-0.4, 0.4])
    models = scaling * rng.multivariate_normal([0] * devices, np.linalg.inv(precision), weights).T
    fleet = fleet_of(models, 150, "squared", seed, noise=scaling)
    job = Job(loss="squared", regularizer="graphical", lam=0.003, ridge=0, scale="none")
    done = simulate(fleet, job)
    assert done.converged
    above = np.triu_indices(devices, 1)
    found = done.model().relationships.dense()
    assert f1_score(precision[above] != 0, found[above] != 0) >= 0.7


@pytest.mark.parametrize("method", ["splitting", "mocha"])
@pytest.mark.parametrize("l1", [0.0, 0.05])
def test_graphical_never_raises_its_objective_and_ends_at_the_best_w_for_its_omega(l1, method):
    fleet = random_fleet(5, 5, "logistic", rows=20)
    options = {"lam": 0.01, "ridge": 0.01, "l1": l1, "omega_l1": 0.01, "omega_every": 3}
    job = Job(
        loss="logistic", regularizer="graphical", scale="none", tol=5e-5, method=method, **options
    )

    def terms_in_w(w, omega):
        smooth = job.lam * quadratic(w, omega) + job.ridge * cp.sum_squares(w)
        return fleet_loss(fleet, job, [w[t] for t in range(5)]) + smooth + l1 * cp.sum(cp.abs(w))

    def joint(model):
        w, omega = model.weights[:, 0], model.relationships.dense()
        alone = job.omega_l1 * np.abs(omega).sum() - job.lam * 6 * np.linalg.slogdet(omega)[1]
        return terms_in_w(w, omega).value + alone

    values = []
    done = simulate(fleet, job, World.instant(), lambda c: values.append(joint(c.model())))
    assert done.converged
    assert np.diff(values).max() <= 1e-9
    best = minimum(terms_in_w(cp.Variable((5, 6)), done.model().relationships.dense()))
    assert done.primal == pytest.approx(best, rel=1e-4)

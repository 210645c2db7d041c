import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from fedmocha.core.graph import graph_from_edges
from fedmocha.core.job import Job
from fedmocha.core.relationships import Relationships, average
from fedmocha.optimize.regularizers import make_regularizer

NAMES = [f"d{t}" for t in range(12)]
GROUPS = np.arange(12) % 3
TOGETHER = GROUPS[:, None] == GROUPS
OPTIONS = {
    "covariance": {},
    "clustered": {},
    "graphical": {},
    "mean": {"groups": dict(zip(NAMES, map(str, GROUPS), strict=True))},
    "graph": {"graph": graph_from_edges((NAMES[i], NAMES[j], 1) for i, j in np.argwhere(TOGETHER))},
}


def learned(kind, seed=0):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(3, 200))[GROUPS] + 0.3 * rng.normal(size=(12, 200))
    regularizer = make_regularizer(Job(regularizer=kind, lam=1, **OPTIONS[kind]), NAMES, 200)
    regularizer.refit(w)
    return regularizer.relationships(w)


@pytest.mark.parametrize("kind", OPTIONS)
def test_like_devices_are_similar_and_close_for_every_kind_of_omega(kind):
    relationships = learned(kind)
    similarity = relationships.similarity(range(12), range(12))
    assert similarity[TOGETHER].min() > similarity[~TOGETHER].max() + 0.1
    assert np.abs(similarity).max() == 1
    assert relationships.similarity([4, 1], [1]) == pytest.approx(similarity[[4, 1]][:, [1]])
    found = KMeans(3, n_init=3, random_state=0).fit_predict(relationships.embedding())
    assert adjusted_rand_score(GROUPS, found) == 1


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_mean_over_classes_is_stored_and_read_back(kind, tmp_path):
    each = [learned(kind, seed) for seed in range(3)]
    np.savez(tmp_path / "omega.npz", **average(each).to_arrays())
    with np.load(tmp_path / "omega.npz", allow_pickle=False) as arrays:
        stored, read = arrays["omega"], Relationships.from_arrays(arrays)
    assert stored == pytest.approx(np.mean([one.dense() for one in each], axis=0))
    assert read.names == tuple(NAMES)
    assert read.block([7, 2, 5]) == pytest.approx(stored[np.ix_([7, 2, 5], [7, 2, 5])])

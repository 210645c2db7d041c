"""Design matrices and measures, against scikit-learn."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn import metrics
from sklearn.kernel_approximation import RBFSampler
from sklearn.preprocessing import StandardScaler

from fedmocha.core.errors import PeerError
from fedmocha.core.metrics import score
from fedmocha.preprocessing.fourier import draw_directions
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.outline import Features
from fedmocha.tables.arrays import table_of
from support.tables import labelled, schema_of, summary_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, [1, 10, 0.1, 2, 2, 2, 0], (200, 7))
X[:, :6] *= RANDOM.random((200, 6)) < 0.6
Y = RANDOM.normal(5, 1, 200)


def design(X, features, which=None):
    table = table_of(X, Y)
    rows = Transform(schema_of(table), features).rows(table, which)
    matrix = rows.matrix.toarray() if sparse.issparse(rows.matrix) else rows.matrix
    return matrix if rows.offset is None else matrix - rows.offset


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_scaling_keeps_the_users_numbers(dtype):
    matrix = design(X.astype(dtype), Features("none"))
    assert matrix.dtype == dtype
    assert np.array_equal(matrix, np.c_[X.astype(dtype), np.ones(200)])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", ["center", "standard"])
def test_scaling_is_scikit_learns(scale, form):
    which = np.arange(0, 200, 3)
    expected = StandardScaler(with_std=scale == "standard").fit_transform(X)[which]
    matrix = design(form(X), Features(scale), which)
    assert matrix == pytest.approx(np.c_[expected, np.ones(len(which))], abs=1e-5)


def test_centring_leaves_a_sparse_table_sparse_and_untouched():
    table = table_of(sparse.csr_array(X), Y)
    rows = Transform(schema_of(table), Features("standard")).rows(table, None)
    assert rows.matrix.nnz == table.numbers.nnz + 200
    assert np.array_equal(table.numbers.toarray(), X)


def test_columns_by_name_indicators_and_empty_cells():
    fleet = pd.DataFrame({"a": [1, 3] * 2, "kind": ["x", "y"] * 2, "b": [5] * 4})
    transform = Transform(schema_of(table_of(fleet, [0, 1] * 2)), Features("none"))
    late = pd.DataFrame({"Kind": ["Y", "new", None], "B": [7, 8, 9], "a": [np.nan, 0, 1]})
    assert transform.input_names() == ("a", "b", "kind=x", "kind=y")
    assert transform.rows(table_of(late, None), None).matrix.tolist() == [
        [2, 7, 0, 1, 1],
        [0, 8, 0, 0, 1],
        [1, 9, 0, 0, 1],
    ]
    lacking = transform.rows(table_of(late[["a"]], None), None)
    assert lacking.matrix.tolist() == [[2, 5, 0, 0, 1], [0, 5, 0, 0, 1], [1, 5, 0, 0, 1]]


def test_targets():
    def targets(fleet, own, scale="none", **options):
        transform = Transform(schema_of(labelled(fleet), **options), Features(scale))
        return transform.targets(labelled(own), None).tolist()

    assert targets([9, 10], [10, 9]) == [[1, -1]]
    assert targets([1, 4, 5], [5, 4], positive="4") == [[-1, 1]]
    assert targets(["a", "b", "c"], ["C", "new"]) == [[-1, -1], [-1, -1], [1, -1]]
    assert targets([0.5, 1.5], [3]) == [[3]]
    assert targets([0.5, 1.5], [3], "center") == [[2]]


def test_random_features_approximate_the_kernel_better_than_plain_ones():
    scaled = StandardScaler().fit_transform(X)
    typical = np.sqrt(np.mean(pdist(scaled) ** 2) * 199 / 200)
    gamma = 1 / (2 * (0.5 * typical) ** 2)
    kernel = metrics.pairwise.rbf_kernel(scaled, gamma=gamma)
    ours = [design(X, Features("standard", 512, 0.5, seed))[:, :-1] for seed in range(8)]
    plain = [
        RBFSampler(gamma=gamma, n_components=512, random_state=seed).fit_transform(scaled)
        for seed in range(8)
    ]
    errors = [np.mean([(z @ z.T - kernel) ** 2 for z in each]) for each in (ours, plain)]
    assert errors[0] < 0.7 * errors[1]
    assert np.linalg.norm(ours[0], axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("components", [3, 64])
def test_random_features_are_the_same_for_sparse_rows(components):
    features = Features("none", components, 1.0, 5)
    dense = design(X, features)
    assert (dense.shape, dense.dtype) == ((200, components + 1), np.float32)
    assert design(sparse.csr_array(X), features) == pytest.approx(dense, abs=1e-4)


def test_a_seed_gives_the_same_directions_everywhere():
    # The first direction is the generator's first normal vector, which NumPy has frozen.
    assert draw_directions(2, 4, 0)[:, 0] == pytest.approx([1.7640524, 0.978738])
    assert np.dot(*draw_directions(2, 4, 0).T) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("features", [("odd",), ("none", 10**6, 1.0), ("none", 8, np.nan)])
def test_features_that_make_no_sense_are_refused(features):
    with pytest.raises(PeerError):
        Transform(schema_of(labelled([0, 1])), Features(*features))


def test_a_tall_table_is_never_copied_but_for_its_design():
    table = table_of(np.ones((100_000, 100), np.float32), np.arange(100_000) % 2)
    which = np.arange(1, 100_000)
    schema = schema_of(table)
    tracemalloc.start()
    summary_of(table, which=which)
    Transform(schema, Features("standard")).rows(table, which)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * table.numbers.nbytes


def test_two_class_measures():
    truth, scores = Y > 5.8, np.round(Y - 5.5 + X[:, 0] / 3)
    found = score(scores[None], np.where(truth, 1.0, -1.0)[None], True)
    assert found.error == pytest.approx(1 - metrics.accuracy_score(truth, scores > 0))
    assert found.balanced_error == pytest.approx(
        1 - metrics.balanced_accuracy_score(truth, scores > 0)
    )
    assert found.auc == pytest.approx(metrics.roc_auc_score(truth, scores))


def test_many_class_measures():
    truth = np.arange(200) % 7 % 3
    members = truth == np.arange(3)[:, None]
    scores = members + np.random.default_rng(1).normal(size=(3, 200))
    found = score(scores, 2.0 * members - 1, True)
    chosen = scores.argmax(axis=0)
    assert found.error == pytest.approx(np.mean(chosen != truth))
    assert found.balanced_error == pytest.approx(1 - metrics.balanced_accuracy_score(truth, chosen))
    assert found.auc == pytest.approx(metrics.roc_auc_score(members.T, scores.T))


def test_measures_that_do_not_apply():
    one_class = score(np.array([[1.0, -1.0]]), np.ones((1, 2)), True)
    assert (one_class.error, one_class.balanced_error, one_class.auc) == (0.5, None, None)
    assert score(np.array([[1.0, 7.0]]), np.zeros((1, 2)), False).error == 5

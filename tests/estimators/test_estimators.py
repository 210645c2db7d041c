"""The estimators, against scikit-learn's conventions and its own models."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.utils.estimator_checks import parametrize_with_checks

from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.storage.model_file import read_model, write_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(1, 1, (180, 3))
DEVICES = np.array(["p10", "p2", "p1"] * 60)
Y = X[:, 0] + X[:, 1] * np.tile([1, -1, 0.5], 60) + RANDOM.normal(0, 0.3, 180)
WITH_ONE = np.c_[X, np.ones(180)]
EXACT = {"regularizer": "local", "lam": 0.5, "weighting": "row", "scale": "none", "tol": 1e-6}


@parametrize_with_checks(
    [MultiTaskClassifier(lam=0.01, loss="logistic"), MultiTaskRegressor(lam=0.01)],
    expected_failed_checks=lambda _: {"check_class_weight_classifiers": "takes no weight a class"},
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix, pd.DataFrame])
def test_local_models_are_ridge_regressions(form):
    model = MultiTaskRegressor(**EXACT).fit(form(X), Y, devices=DEVICES)
    assert model.devices_.tolist() == ["p1", "p2", "p10"]
    predicted = model.predict(form(X), devices=DEVICES)
    for i, device in enumerate(model.devices_):
        own = device == DEVICES
        oracle = Ridge(alpha=1, fit_intercept=False).fit(WITH_ONE[own], Y[own])
        assert [*model.coef_[i], model.intercept_[i]] == pytest.approx(oracle.coef_, abs=1e-2)
        assert predicted[own] == pytest.approx(X[own] @ model.coef_[i] + model.intercept_[i])


def test_probabilities_are_logistic_regressions():
    y = np.where(Y > 1, "a", "A")
    model = MultiTaskClassifier(**EXACT).fit(X, y)
    oracle = LogisticRegression(fit_intercept=False, tol=1e-8).fit(WITH_ONE, y)
    assert model.classes_.tolist() == ["A", "a"]
    assert model.predict_proba(X) == pytest.approx(oracle.predict_proba(WITH_ONE), abs=1e-2)
    assert not hasattr(MultiTaskClassifier(loss="hinge"), "predict_proba")


def test_an_unseen_device_gets_the_fleets_model():
    model = MultiTaskRegressor(lam=0.01).fit(X, Y, devices=DEVICES)
    mean = X[:2] @ model.coef_.mean(axis=0) + model.intercept_.mean()
    assert model.predict(X[:2], devices=["who", "else"]) == pytest.approx(mean)
    with pytest.warns(UserWarning, match="no devices were given"):
        assert model.predict(X[:2]) == pytest.approx(mean)
    assert np.trace(model.omega_) == pytest.approx(1)


def test_devices_in_a_column_and_text_in_a_frame(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc")).assign(
        who=DEVICES, kind=np.where(X[:, 2] > 1, "u", "v")
    )
    y = np.array(["low", "mid", "top"])[np.digitize(Y, [0, 2])]
    named = MultiTaskClassifier(lam=1e-3, device_column="who").fit(frame, y)
    given = MultiTaskClassifier(lam=1e-3).fit(frame.drop(columns="who"), y, devices=DEVICES)
    assert named.features_.tolist() == ["a", "b", "c", "kind=u", "kind=v"]
    assert named.coef_.shape == (3, 3, 5)
    assert np.array_equal(named.coef_, given.coef_)
    assert named.score(frame, y) > 0.75
    write_model(tmp_path / "model.npz", named.model_)
    assert read_model(tmp_path / "model.npz").schema.classes == ("low", "mid", "top")


def test_devices_in_an_arrays_column():
    numbers = np.arange(180) % 3
    given = MultiTaskRegressor(lam=0.01).fit(X, Y, devices=numbers)
    inside = MultiTaskRegressor(lam=0.01, device_column=0).fit(np.c_[numbers, X], Y)
    assert inside.predict(np.c_[numbers, X]) == pytest.approx(given.predict(X, devices=numbers))


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (-1, 1), ("ill", "well"), (False, True)])
@pytest.mark.parametrize("positive", [0, 1])
def test_scikit_learns_scorers_are_right_with_positive(labels, positive):
    y, rows = np.array(labels)[(Y > 1).astype(int)], np.c_[np.arange(180) % 3, X]
    model = MultiTaskClassifier(lam=1e-3, positive=labels[positive], device_column=0).fit(rows, y)
    assert model.classes_.tolist() == list(labels)
    right = np.mean(model.predict(rows) == y)
    assert get_scorer("accuracy")(model, rows, y) == model.score(rows, y) == right > 0.9
    assert get_scorer("roc_auc")(model, rows, y) > 0.97
    assert get_scorer("neg_log_loss")(model, rows, y) > -0.25


def test_one_label_against_several_is_asked_for_in_y():
    y = np.digitize(Y, [0, 2])
    with pytest.raises(ValueError, match="fit and score with `y == 2`"):
        MultiTaskClassifier(lam=1e-3, positive=2).fit(X, y, devices=DEVICES)
    with pytest.raises(ValueError, match="positive=7 is not among the labels"):
        MultiTaskClassifier(lam=1e-3, positive=7).fit(X, y, devices=DEVICES)
    model = MultiTaskClassifier(lam=1e-3).fit(X, y == 2, devices=DEVICES)
    assert model.classes_.tolist() == [False, True]
    assert np.mean(model.predict(X, DEVICES) == (y == 2)) > 0.9


def test_a_graph_and_groups_say_who_is_alike():
    together = np.array([[1, 0, -1], [0, 0, 0], [-1, 0, 1]])
    groups = {"p1": 0, "p2": 1, "p10": 0}
    for options in (
        {"regularizer": "graph", "graph": together},
        {"regularizer": "mean", "groups": groups},
    ):
        coef = MultiTaskRegressor(lam=100, ridge=1e-2, **options).fit(X, Y, DEVICES).coef_
        assert coef[:, 1] == pytest.approx([0.75, -1, 0.75], abs=0.15)


def test_stopping_short_is_a_warning():
    with pytest.warns(ConvergenceWarning, match="max_rounds"):
        model = MultiTaskRegressor(lam=1, max_rounds=2, tol=1e-9).fit(X, Y, devices=DEVICES)
    assert model.coef_.shape == (3, 3)


@pytest.mark.parametrize("options", [{"lam": -1}, {"loss": "hinge"}, {"device_column": "who"}])
def test_bad_keywords_are_value_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MultiTaskRegressor(**options).fit(X, Y)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_manuals_examples_score_each_device_with_its_own_model(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    scores = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 3
    assert min(scores) > 0.9

"""A category of many values makes a design that is mostly zeros, and is held without them."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from fedmocha.device_agent.examples import Selected
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.device_agent.solver.design import Design
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.methods.trees import booster
from fedmocha.preprocessing.rows import Rows
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.outline import Features
from fedmocha.tables.arrays import table_of
from support.tables import schema_of

RANDOM = np.random.default_rng(0)
ITEMS = RANDOM.integers(80, size=2_000)
FRAME = pd.DataFrame(RANDOM.normal(20, 3, (2_000, 3)), columns=["a", "b", "c"])
NUMBERS = ((FRAME - FRAME.mean()) / FRAME.std(ddof=0)).to_numpy()
FRAME["item"] = [f"item {each:02}" for each in ITEMS]
Y = NUMBERS @ [1, 2, 0] + RANDOM.normal(size=80)[ITEMS] + RANDOM.normal(size=2_000)
DESIGN = np.column_stack([NUMBERS, np.eye(80)[ITEMS], np.ones(2_000)])
TABLE = table_of(FRAME, Y)


@pytest.fixture(scope="module")
def transform():
    return Transform(schema_of(TABLE), Features("standard"))


def test_a_long_design_is_the_short_ones_without_their_zeros(transform):
    whole, few = transform.rows(TABLE, None), transform.rows(TABLE, np.arange(5, 50))
    assert whole.matrix.nnz == 5 * 2_000 and whole.offset is None and not few.sparse
    assert np.array_equal(whole.dense(slice(5, 50)), few.matrix)
    assert whole.dense(slice(None)) == pytest.approx(DESIGN, abs=1e-6)


@pytest.mark.parametrize("first", [100, 1_900])
def test_rows_are_appended_to_either_form(transform, first):
    selected = Selected([TABLE.take(slice(first))], [transform], [None])
    held = selected.design()
    grown = selected.plus(TABLE.take(slice(first, None))).design()
    assert held.sparse == (first > 100)
    assert grown.dense(slice(None)) == pytest.approx(DESIGN, abs=1e-6)


def test_the_moment_of_sparse_rows():
    which, weights = np.arange(0, 2_000, 3), RANDOM.random(2_000)
    design = Design(Rows(sparse.csr_array(DESIGN[:, ::-1])[:, ::-1]))
    assert design.moment_flops(1) < design.size**2
    task = design.moment(which, weights)
    with pytest.raises(StopIteration) as end:
        while True:
            next(task)
    assert end.value.value == pytest.approx(DESIGN[which].T * weights[which] @ DESIGN[which])


def test_the_models_are_scikit_learns():
    options = {"regularizer": "local", "lam": 1e-3, "tol": 1e-8, "scale": "standard"}
    ours = MultiTaskRegressor(**options).fit(FRAME, Y)
    theirs = Ridge(2 * 2_000 * 1e-3, fit_intercept=False).fit(DESIGN, Y - Y.mean())
    assert ours.predict(FRAME) == pytest.approx(theirs.predict(DESIGN) + Y.mean(), abs=2e-3)
    ours = MultiTaskClassifier(**options).fit(FRAME, Y > 0)
    theirs = LogisticRegression(C=1 / (2 * 2_000 * 1e-3), fit_intercept=False, tol=1e-9)
    wanted = theirs.fit(DESIGN, Y > 0).decision_function(DESIGN)
    assert ours.decision_function(FRAME) == pytest.approx(wanted, abs=5e-3)


@pytest.mark.parametrize("share_used", [1, 0.6])
def test_trees_are_the_same_when_grown_on_an_indicators_few_rows(
    transform, monkeypatch, share_used
):
    bins = np.ascontiguousarray(np.digitize(DESIGN[:, :-1], [0.5, 1.5]).T, np.uint8)
    bins[3] *= RANDOM.integers(1, 9, 2_000, np.uint8)  # As a rare word's counts would be.
    used, targets = RANDOM.random(2_000) < share_used, (Y - NUMBERS @ [1, 2, 0])[None]

    def grown():
        own = booster.Booster(targets, used, transform.schema, False, 1.0)
        (meter := FlopMeter(1e9)).limit(60)
        return own.grow(bins, own.first_guess(), 10, np.random.default_rng(1), meter)

    assert booster._raised(bins).is_listed.sum() == 80
    by_few = grown()
    monkeypatch.setattr(booster, "_MOST_RAISED", 0)
    assert len(by_few) > 400 and by_few == grown()

"""A group of devices is summarised and scored as its devices would be one by one."""

from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedmocha.core.errors import InputError
from fedmocha.core.losses import make_loss
from fedmocha.core.metrics import evaluate, evaluate_each
from fedmocha.device_agent.dataset import Dataset, summaries_of
from fedmocha.preprocessing.cover import Cover
from fedmocha.protocol.outline import Hint, LeftOut, Sentinel, Welcome, Wild
from fedmocha.tables.arrays import table_of

WELCOME = Welcome(0, 0.0, None, "auto", True, True, salt=1)
TARGETS = {
    "classes": lambda x: np.where(x[:, 0] > 0, 1.0, -1.0),
    "quantity": lambda x: x[:, 0] + x[:, 2],
    "words": lambda x: np.where(x[:, 0] > 0, "up", "down"),
}


def fleet_of(target):
    """Plain tables of two lengths, and among them one with each thing that cleaning finds."""
    random, tables = np.random.default_rng(0), {}
    odd = ["wild", "code", "counter", "gaps", "lone", "leak", "clock", "text", "target", "secret"]
    for name in ["a", *odd, "b", "longer", "c", "longer too"]:
        x = random.normal(size=(40 if name.startswith("longer") else 30, 3))
        y, frame = TARGETS[target](x), pd.DataFrame(x, columns=["p", "q", "r"])
        cells = {
            "wild": (3, 1e7),
            "code": (3, -999.0),
            "counter": (slice(None), np.arange(30.0)),
            "gaps": ([3, 9], np.nan),
            "lone": (slice(2, None), np.nan),
            "leak": (slice(None), (y == "up") * 1.0 if target == "words" else 2 * y),
        }
        if name in cells:
            frame.loc[cells[name][0], "q"] = cells[name][1]
        elif name == "clock":
            frame = frame.drop(columns="q").assign(time=1.7e9 + 3600 * random.permutation(30))
        elif name == "text":
            frame["place"] = random.choice(["home", "work"], 30)
        elif name == "target" and target == "quantity":
            y[3] = 1e7
        tables[name] = table_of(frame, y)
    return tables


def summarised(tables, welcome):
    datasets = {name: Dataset(table, welcome, 0, name) for name, table in tables.items()}
    if "secret" in datasets:
        datasets["secret"].cover = Cover(5, 7, exact=False)
    return dict(zip(tables, summaries_of([*datasets.values()], welcome, [*tables]), strict=True))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("terms", [{}, {"test_fraction": 0.2, "wants_sketch": True}])
def test_a_group_is_summarised_as_its_devices_are_alone(target, terms):
    tables, welcome = fleet_of(target), replace(WELCOME, **terms)
    together = summarised(tables, welcome)
    for name, table in tables.items():
        alone = summarised({name: table}, welcome)[name]
        np.testing.assert_equal(astuple(together[name]), astuple(alone), name)
    assert together["wild"].wild == (Wild("q", 1),)
    assert together["code"].sentinels == (Sentinel("q", -999),)
    assert together["counter"].left_out == (LeftOut("q", "counter"),)
    assert together["lone"].left_out == (LeftOut("q", "nearly empty"),)
    assert together["leak"].hints == (Hint("q", "leak"),)
    assert [each.name for each in together["clock"].times] == ["time"]
    assert together["target"].wild == (Wild("", 1),) * (target == "quantity")
    if not terms:
        assert together["gaps"].empty_cells == (0, 2, 0)
        assert together["c"].means == pytest.approx(tables["c"].numbers.mean(axis=0))
        assert together["c"].spreads == pytest.approx(tables["c"].numbers.std(axis=0))


def test_an_error_in_a_group_names_its_table():
    tables = fleet_of("classes")
    tables["c"] = replace(fleet_of("quantity")["c"], source="c.csv")
    with pytest.raises(InputError, match=r"c\.csv: this loss needs classes, .* 30 distinct"):
        summarised(tables, replace(WELCOME, target="classes"))


@pytest.mark.parametrize(("loss", "outputs"), [("logistic", 1), ("softmax", 3), ("squared", 1)])
def test_a_group_is_scored_as_its_devices_are_alone(loss, outputs):
    random, starts = np.random.default_rng(0), np.array([0, 0, 30, 31, 31, 60, 60])
    truth = random.integers(max(outputs, 2), size=60)
    targets = np.where(truth == np.arange(3)[-outputs:, None] - (outputs == 1), 1.0, -1.0)
    scores, weights = (targets + 2 * random.normal(size=targets.shape)).round(), random.random(60)
    classes, gains = loss != "squared", np.arange(1.0, 7)
    floors = np.array([-np.inf] * 4 + [-np.inf if classes else 0.0] * 2)
    loss, options = make_loss(loss, 1), {"classes": classes, "breakdown": True}
    found = evaluate_each(
        loss, scores, targets, weights, starts, target_gain=gains, floor=floors, **options
    )
    assert [each.rows for each in found] == [0, 30, 1, 0, 29, 0] and found[2].auc is None
    for device in (1, 2, 4):
        own = slice(*starts[device : device + 2])
        options |= {"target_gain": gains[device], "floor": floors[device]}
        alone = evaluate(loss, scores[:, own], targets[:, own], weights[own], **options)
        assert found[device] == alone
    truth, score = truth[31:], scores[0, 31:]
    if not classes:
        residuals = np.maximum(score, 0) - targets[0, 31:]
        assert found[4].error == pytest.approx(np.mean(residuals**2) ** 0.5 / 5)
    elif outputs == 1:
        assert found[4].auc == pytest.approx(roc_auc_score(truth, score))
        assert 1 - found[4].balanced_error == pytest.approx(
            balanced_accuracy_score(truth, score > 0)
        )

"""The sums over test rows from which confusions and calibration are shown."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from fedmocha.coordinator.watch.mistakes import calibration, confusions
from fedmocha.core.losses import log_probabilities, make_loss
from fedmocha.core.metrics import FEWEST_ROWS, Scores, evaluate
from fedmocha.protocol.messages import EvaluateResult
from fedmocha.protos.codec import decode_uplink, encode

SOFTMAX = make_loss("softmax", 1)


def draw(classes, rows, seed=0):
    """Scores, and labels that are drawn with the probabilities that those give."""
    generator = np.random.default_rng(seed)
    scores = generator.normal(-1, 2, size=(classes if classes > 2 else 1, rows))
    return scores, (
        log_probabilities(SOFTMAX, scores) + generator.gumbel(size=(classes, rows))
    ).argmax(0)


def scored(scores, labels, loss="softmax"):
    wanted = np.arange(len(scores))[:, None] if len(scores) > 1 else np.ones((1, 1))
    targets, weights = np.where(labels == wanted, 1.0, -1.0), np.ones(len(labels))
    return evaluate(make_loss(loss, 1), scores, targets, weights, classes=True, breakdown=True)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_confusions_are_those_of_the_confusion_matrix(classes):
    scores, labels = draw(classes, 400)
    matrix = confusion_matrix(labels, log_probabilities(SOFTMAX, scores).argmax(axis=0))
    mistakes = matrix - np.diag(matrix.diagonal())

    found, note = confusions([scored(scores, labels)] * 2, "0123"[:classes])

    assert len(found) == classes and note == "On 800 of 800 test rows."
    for each in found:
        label = int(each.name)
        assert (each.rows, each.wrong) == (2 * matrix[label].sum(), 2 * mistakes[label].sum())
        assert (int(each.taken_for), each.taken) == (
            mistakes[label].argmax(),
            2 * mistakes[label].max(),
        )


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(("boldness", "verdict"), [(1, "Yes."), (5, "No.")])
def test_true_probabilities_are_believed_and_overstated_ones_are_not(classes, boldness, verdict):
    devices = [draw(classes, 30, seed) for seed in range(200)]

    bins, note = calibration(
        [scored(boldness * s, labels) for s, labels in devices], "ab" * classes
    )

    assert note.startswith(verdict) and sum(each.rows for each in bins) == 6000


def test_a_hinge_has_no_probabilities():
    bins, note = calibration([scored(*draw(2, 50), "hinge")], "ab")

    assert not bins and "gives no probabilities" in note


@pytest.mark.parametrize("classes", [2, 7])
def test_no_sum_is_of_a_single_row(classes):
    for rows in range(1, 60):
        found = scored(*draw(classes, rows, rows))

        assert min((*found.confusions[1::5], *found.calibration[::3], 9)) >= FEWEST_ROWS
        assert 1 not in found.confusions[4::5] and found.sound
        assert sum(found.calibration[::3]) == (rows if rows >= FEWEST_ROWS else 0)


def test_a_thousand_classes_take_little_room_and_survive_the_wire_and_the_file():
    found = scored(*draw(1000, 5000))

    wire, text = encode(EvaluateResult(1, None, found)), json.dumps(found.to_json())

    assert len(wire) < 300 and len(text) < 800 and found.confusions
    assert decode_uplink(wire).test == Scores.from_json(json.loads(text)) == found


@pytest.mark.parametrize(
    "lie",
    [
        {"rows": 0},
        {"auc": float("nan")},
        {"confusions": (0, 5, 1)},
        {"confusions": (0, 5, 6, 0, 0)},
        {"confusions": (0, 999, 1, 0, 0)},
        {"confusions": (0, 1, 0, 0, 0) * 21},
        {"calibration": (0, 0, 0)},
        {"calibration": (5, 6, 100)},
        {"calibration": (5, 1, 501)},
    ],
)
def test_impossible_sums_are_unsound(lie):
    assert not replace(scored(*draw(2, 50)), **lie).sound


def test_a_class_that_the_fleet_does_not_have_is_passed_over():
    stray = Scores(20, 0.1, None, None, confusions=(2**63, 5, 1, 0, 0, 1, 10, 1, 0, 0))

    assert [each.name for each in confusions([stray], "abc")[0]] == ["b"]

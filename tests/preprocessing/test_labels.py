"""Counts, codes, slips, and sites that write their labels differently."""

import numpy as np
import pytest

from fedmocha.core.errors import InputError
from fedmocha.tables.arrays import table_of
from support.tables import labelled, schema_of, trained

DRAWS = {
    "visits": (lambda random: random.poisson(1.5, 300), False),
    "many visits": (lambda random: random.poisson(6, 500), False),
    "few rows": (lambda random: np.round(random.normal(7, 1.7, 120)), False),
    "waits": (lambda random: random.geometric(0.45, 400), False),
    "codes": (lambda random: random.integers(1, 7, 300), True),
    "few codes": (lambda random: random.integers(0, 6, 40), True),
    "uneven codes": (
        lambda random: random.choice(6, 900, p=[0.38, 0.3, 0.12, 0.1, 0.05, 0.05]),
        True,
    ),
    "a rare code": (lambda random: random.choice(6, 900, p=[0.198] * 5 + [0.01]), True),
    "three codes": (lambda random: random.choice(3, 300, p=[0.8, 0.17, 0.03]), True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_whole_numbers_are_a_quantity_only_where_they_fall_away_like_one(name):
    draw, classes = DRAWS[name]
    found = [bool(schema_of(labelled(draw(np.random.default_rng(s)))).classes) for s in range(40)]
    assert found.count(classes) >= (39 if classes else 36)


def test_the_classes_are_printed_with_the_way_to_a_quantity():
    random = np.random.default_rng(0)
    fleet = {"a": table_of(random.normal(size=(60, 2)), np.arange(60) % 3)}
    reason = trained(fleet, lam=1.0)["loss_reason"]
    assert "'0', '1', '2'" in reason and "`loss=squared`" in reason
    fleet = {
        "a": table_of(fleet["a"].numbers, np.arange(60) % 3, columns={"y": {"kind": "number"}})
    }
    assert trained(fleet, lam=1.0)["classes"] == []


@pytest.mark.parametrize(
    ("counts", "rare_labels"),
    [
        ({"walk": 100, "sit": 90, "wlak": 4}, ("wlak",)),
        ({"yes": 40, "no": 40, "y": 1}, ("y",)),
        ({"0": 50, "1": 50, "11": 1}, ("11",)),
        ({"walking up": 80, "sit": 60, "walking_up": 7}, ("walking_up",)),
        ({"ok": 500, "fault": 2}, ()),
        ({"walk": 100, "sit": 90, "fall": 4}, ()),
        ({"typeA": 200, "typeB": 200, "typeC": 4}, ()),
        ({"stage II": 200, "stage I": 200, "stage III": 5}, ()),
    ],
)
def test_a_rare_label_is_no_class(counts, rare_labels):
    schema = schema_of(labelled(np.repeat(list(counts), list(counts.values()))))
    assert schema.rare_labels == rare_labels and len(schema.classes) == len(counts) - len(
        rare_labels
    )


def test_a_rare_labels_rows_are_neither_learned_from_nor_scored():
    random = np.random.default_rng(0)
    rows = random.normal(size=(80, 2))
    labels = np.where(rows[:, 0] > 0, "walk", "sit")
    labels[[3, 70]] = "wlak"
    result = trained({"a": table_of(rows, labels)}, lam=0.01, test_fraction=0.25)
    assert result["classes"] == ["sit", "walk"] and "'wlak'" in result["notes"][0]
    assert result["devices"][0]["train"]["rows"] == 78


@pytest.mark.parametrize(
    "sites",
    [
        [[0, 1], [0, 1], [-1, 1]],
        [[0, 1], [1, 2]],
        [["yes", "no"], ["Y", "N"]],
        [["walk", "sit"], ["gehen", "sitzen"]],
        [["walk", "sit", "run"], ["walking", "sit"]],
        [["lie_down", "sit"], ["lie down", "sit"]],
    ],
)
def test_sites_that_write_their_labels_differently_are_shown(sites):
    with pytest.raises(InputError, match=r"different ways: .* on '000'.*; .* on '00[12]'"):
        schema_of(*(labelled(labels * 10) for labels in sites))
    every = sorted({str(label) for labels in sites for label in labels})
    columns = {"y": {"values": every}}
    declared = (table_of(np.ones((len(each) * 5, 1)), each * 5, columns=columns) for each in sites)
    assert len(schema_of(*declared).classes) == len(every)


@pytest.mark.parametrize(
    "sites",
    [
        [[0, 1], [2, 3], [4, 5]],
        [[0, 1], [1, 2], [0, 2]],
        [["walk", "sit"], ["walk", "run"], ["lie"]],
        [["walking", "sit"], ["walking upstairs", "sit"]],
        [["a"], ["b"], ["c"]],
    ],
)
def test_devices_may_lack_classes(sites):
    classes = schema_of(*(labelled(labels * 10) for labels in sites)).classes
    assert len(classes) == len({label for labels in sites for label in labels})

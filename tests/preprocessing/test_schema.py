"""What devices say of their rows, and what the fleet agrees from it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fedmocha.core.errors import InputError, PeerError
from fedmocha.preprocessing.schema import check_match, outputs
from fedmocha.preprocessing.summary import fingerprint
from fedmocha.preprocessing.wellformed import check_summary
from fedmocha.protocol.outline import Category, LeftOut, Levels
from fedmocha.tables.arrays import table_of
from support.tables import labelled, schema_of, summary_of


def frame_table(**columns):
    frame = pd.DataFrame(columns)
    return table_of(frame, np.arange(len(frame)) % 2)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_pooled_statistics_are_those_of_all_the_rows(form):
    random = np.random.default_rng(0)
    X = random.normal([0, 1000, -3], [1, 5, 0.01], (100_000, 3))
    X[random.random(X.shape) < 0.3] = 0
    X[random.random(X.shape) < 0.1] = np.nan
    X[:3, 0] = np.nan
    y = random.normal(7, 2, len(X))
    parts = np.split(np.arange(len(X)), [3, 50])
    schema = schema_of(*(table_of(form(X[rows]), y[rows]) for rows in parts))
    assert schema.means == pytest.approx(np.nanmean(X, axis=0), rel=1e-6)
    assert schema.spreads == pytest.approx(np.nanstd(X, axis=0), rel=1e-6)
    assert (schema.target_mean, schema.target_spread) == pytest.approx((y.mean(), y.std()))
    assert summary_of(table_of(form(X), y)).empty_cells == tuple(np.isnan(X).sum(axis=0))


def test_only_training_rows_are_measured_but_every_row_has_its_category():
    table = frame_table(a=[1, 2, 3, 99], kind=["x", "x", "x", "new"])
    summary = summary_of(table, which=np.arange(3))
    assert (summary.rows, summary.means[0], summary.text[0].values) == (3, 2, ("new", "x"))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 24) | st.just(0.5), min_size=3, max_size=80), st.data())
def test_classes_or_regression_does_not_depend_on_how_rows_fall(labels, data):
    labels = np.array([0, 1, *labels], float)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(labels) - 1), max_size=30)))
    scattered = schema_of(*map(labelled, np.split(labels, cuts)))
    assert scattered.classes == schema_of(labelled(labels)).classes


@pytest.mark.parametrize(
    ("devices", "classes"),
    [
        ([[10, 10], [9.0]], ("9", "10")),
        ([["Walk", "sit"], ["walk", "Run"], ["walk"]], ("Run", "sit", "walk")),
        ([[1, 2, 3], [3, 3, 3]], ("1", "2", "3")),
        ([[120, 340], [95, 410]], ()),
        ([[0, 1], [0.5]], ()),
        ([list(range(21)) * 5], ()),
    ],
)
def test_classes(devices, classes):
    schema = schema_of(*map(labelled, devices))
    assert schema.classes == classes
    assert outputs(schema) == (3 if len(classes) == 3 else 1)


def test_a_quantity_is_never_listed():
    assert summary_of(labelled([0.25, 1])).classes == ()
    assert summary_of(labelled(np.arange(21))).classes == ()
    assert summary_of(labelled([1, 2]), target="numbers").classes == ()
    assert summary_of(labelled([1, 2]), target="classes").target_mean is None


def test_positive_sets_one_label_against_the_rest():
    tables = labelled([1, 4, 5, 4]), labelled([1, 2, 2, 2])
    schema = schema_of(*tables, positive="4.0")
    assert (schema.classes, schema.class_shares) == (("not 4", "4"), (0.75, 0.25))
    assert summary_of(tables[0], positive="4").classes == ("not 4", "4")
    with pytest.raises(InputError, match=r"label '9' .* '1', '2', '4', '5'"):
        schema_of(*tables, positive="9")
    with pytest.raises(InputError, match="no `positive=`, and the fleet has `positive='4'`"):
        check_match(schema, summary_of(tables[0]), "auto")


@pytest.mark.parametrize(
    ("devices", "target", "message"),
    [
        ([[1, 1], [1]], "auto", "nothing to learn"),
        ([[0, 1], ["no", "yes"]], "auto", "its labels are 'no', 'yes'"),
        ([["no", "yes"]], "numbers", "needs a numeric target"),
        ([np.arange(30) / 7], "classes", "needs classes"),
        ([[f"note {i}" for i in range(30)]], "auto", "identifiers or free text"),
    ],
)
def test_targets_that_cannot_be_learned(devices, target, message):
    with pytest.raises(InputError, match=message):
        schema_of(*map(labelled, devices), target=target)


def test_a_late_device_needs_some_of_the_fleets_classes():
    schema = schema_of(labelled(["a", "b"]))
    check_match(schema, summary_of(labelled(["B"])), "auto")
    check_match(schema, summary_of(labelled(["a", "c"])), "auto")
    with pytest.raises(InputError, match="labels 'c'"):
        check_match(schema, summary_of(labelled(["c", "d"])), "auto")


def test_columns_are_matched_by_name():
    schema = schema_of(
        frame_table(a=[0, 0], kind=[np.nan] * 2, b=[2, 2]),
        frame_table(B=[4, 4], A=[2, 2], kind=["y", "y"]),
        frame_table(Kind=["x", "x"], b=[6, 6], a=[4, 4]),
    )
    assert (schema.names, schema.means.tolist()) == (("a", "b"), [2, 4])
    assert schema.text == (Levels("kind", ("x", "y")),)


def test_other_columns_are_refused_by_name():
    fleet = frame_table(a=[1, 2], b=[1, 2], c=[1, 2])
    with pytest.raises(InputError, match=r"lacks 'a', 'b'; it has 'z', 'y',.*; it has text in 'c'"):
        schema_of(fleet, frame_table(z=[1, 2], y=[1, 2], c=["x", "x"]))


def test_sparse_devices_need_not_be_equally_wide():
    narrow, wide = (table_of(sparse.csr_array(np.ones((2, width))), [0, 1]) for width in (1, 3))
    assert schema_of(narrow, wide).means.tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 0},
        {"means": np.float32([np.nan])},
        {"spreads": np.float32([-1])},
        {"spreads": np.float32([1, 1])},
        {"names": ("a", "b")},
        {"names": ("a" * 1001,)},
        {"empty_cells": (3,)},
        {"text": (Category("kind", ("x",)),)},
        {"left_out": (LeftOut("a", "whim"),)},
        {"classes": ("1", "1.0")},
        {"class_counts": (1, 2)},
        {"target_mean": np.inf},
        {"target_spread": None},
    ],
    ids=str,
)
def test_a_malformed_summary_is_the_peers_error(change):
    with pytest.raises(PeerError):
        check_summary(replace(summary_of(labelled([0, 1])), **change))


def test_the_fingerprint_follows_the_rows_and_the_salt():
    def mark(a=1.0, kind="x", salt=b"s"):
        return fingerprint(frame_table(a=[a, 2], kind=[kind, "y"]), salt)

    assert mark() == mark() < 2**63
    assert len({mark(), mark(a=1.0001), mark(kind="z"), mark(salt=b"t")}) == 4

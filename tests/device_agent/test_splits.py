"""Held-out rows and folds predict later use."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.methods.agents import ordinary_agent
from fedmocha.tables.arrays import table_of
from support.planted import design, random_fleet
from support.tables import splits_of, trained
from support.tabletop import Tabletop


@pytest.fixture
def random():
    return np.random.default_rng(0)


def sides(table, **welcome):
    """Each row's fold, or -1 for a test row."""
    splits = splits_of(table, **welcome)
    train, _ = splits.hold_out(0.25, 0)
    side = np.full(len(table), -1)
    side[train] = splits.folds(train, np.zeros((1, len(train))), 5)
    return side


def test_the_test_rows_are_the_last_of_each_class_and_the_folds_are_blocks(random):
    labels = random.integers(3, size=300)
    side = sides(table_of(random.normal(size=(300, 4)), labels))
    assert (side < 0).sum() == 75
    for label in range(3):
        own = side[labels == label]
        assert (np.diff(own) <= 0).all() and set(own) == {-1, 0, 1, 2, 3, 4}
        assert (own < 0).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("split", ["ordered", "random"])
def test_enough_rows_are_left_to_train_on(random, split):
    def sizes(rows, fraction, least):
        table = table_of(random.normal(size=(rows, 2)), np.arange(rows) % 2)
        train, test = splits_of(table, split=split).hold_out(fraction, least)
        assert test is None or sorted([*train, *test]) == list(range(rows))
        return test is not None and (len(train), len(test))

    assert (sizes(40, 0.25, 0), sizes(12, 0.9, 10), sizes(1, 0.5, 0)) == ((30, 10), (10, 2), False)


@pytest.mark.parametrize("classes", [True, False])
def test_a_bout_of_near_copies_is_not_parted(random, classes):
    bout = np.repeat(np.arange(60), random.integers(4, 12, 60))
    rows = random.normal(size=(60, 20))[bout] + 0.05 * random.normal(size=(len(bout), 20))
    target = random.normal(size=60)[bout]
    side = sides(table_of(rows, target > 0 if classes else target))
    assert all(len(set(side[bout == each])) == 1 for each in range(60))
    assert 0.15 < (side < 0).mean() < 0.35


def test_labels_dealt_to_bouts_by_a_coin_cannot_be_predicted(random):
    bout = np.repeat(np.arange(30), 7)
    fleet = {
        f"d{t}": table_of(
            random.normal(size=(30, 40))[bout] + 0.05 * random.normal(size=(210, 40)),
            random.integers(2, size=30)[bout],
        )
        for t in range(8)
    }
    assert trained(fleet, lam=1e-4, test_fraction=0.25)["test_error"] > 0.35
    assert trained(fleet, lam=1e-4, test_fraction=0.25, split="random")["test_error"] < 0.05


def test_copies_stay_together_even_under_another_row_number(random):
    source = random.permutation(np.repeat(np.arange(50), 4))
    frame = pd.DataFrame(random.normal(size=(50, 6))[source]).add_prefix("x")
    side = sides(table_of(frame.assign(row=np.arange(200)), random.integers(2, size=50)[source]))
    assert all(len(set(side[source == each])) == 1 for each in range(50))


@pytest.mark.parametrize("noise", [0, 0.2])
def test_coarse_rows_that_are_equal_by_chance_are_no_copies(random, noise):
    rows = random.integers(3, size=(600, 3)).astype(float)
    side = sides(table_of(rows, (rows.sum(axis=1) > 3) ^ (random.random(600) < noise)))
    assert {tuple(row) for row in rows[side < 0]} <= {tuple(row) for row in rows[side >= 0]}


@pytest.mark.parametrize(
    ("name", "options"),
    [("patient", {}), ("visit", {"split": "ordered"}), ("visit", {"split": "random"})],
)
def test_a_group_stays_together(random, name, options):
    group = random.integers(30, size=120)
    frame = pd.DataFrame({"x": random.normal(size=120), name: [f"p{each}" for each in group]})
    columns = {name: {"kind": "group"}} if options else None
    side = sides(table_of(frame, random.integers(2, size=120), columns=columns), **options)
    assert all(len(set(side[group == each])) == 1 for each in set(group)) and (side < 0).any()


def test_a_file_sorted_by_a_quantity_is_tested_over_its_whole_range(random):
    target = np.sort(random.normal(size=200))
    side = sides(table_of(target[:, None] + random.normal(size=(200, 3)), target))
    assert abs(target[side < 0].mean()) < 0.4 and abs(target[side == 0].mean()) < 0.5


def test_one_model_is_scored_and_another_delivered():
    fleet = random_fleet(3, 4, "squared", rows=40)
    job = Job(regularizer="local", lam=0.05, scale="none", test_fraction=0.25, tol=1e-8)
    top = Tabletop(fleet, job)
    result = top.run().result()

    def fitted(table):
        return Ridge(2 * job.lam * len(table), fit_intercept=False).fit(design(table), table.target)

    for described, (name, table) in zip(result["devices"], fleet.items(), strict=True):
        train, test = table.take(slice(-10)), table.take(slice(-10, None))
        wrong = fitted(train).predict(design(test)) - test.target
        assert described["test"]["error"] == pytest.approx(np.sqrt(np.mean(wrong**2)), rel=1e-3)
        assert top.agents[name].model.weights[0, 0] == pytest.approx(fitted(table).coef_, abs=1e-3)
    assert result["refitted"] and "without" in result["figures"]["test"]


def test_test_rows_unlike_the_others_do_not_make_honest_replies_implausible(random):
    rows = random.normal(size=(40, 2))
    fleet = {"a": Table(rows, None, rows[:, 0] + 300.0 * (np.arange(40) >= 10))}
    result = trained(fleet, lam=10.0, test_fraction=0.75, weighting="row")
    assert result["converged"] and result["devices"][0]["last_error"] is None


@pytest.mark.parametrize("released", [False, True])
def test_a_restart_with_another_least_number_of_rows_trains_on(released):
    fleet = random_fleet(2, 3, "squared", rows=20)
    top = Tabletop(fleet, Job(lam=0.1, test_fraction=0.5, max_passes=0.3))
    top.rounds(3)
    saved = top.agents["d0"].holder.snapshot()
    if released:
        saved = replace(saved, values={k: v for k, v in saved.values.items() if k != "min_rows"})
    top.agents["d0"] = ordinary_agent("d0", fleet["d0"], 2, min_rows=15, saved=saved)
    top.unread["d0"].clear()
    top.say("d0", [top.agents["d0"].hello()])
    assert top.run().converged and top.coordinator.devices["d0"].scores.test.rows == 5

"""Validating forwards in time, and the errors that tuning reports."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from fedmocha.core.job import Job
from fedmocha.methods.dual.scoreboard import Scoreboard
from fedmocha.models.evaluation import evaluate, of_the_fleet
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import from_arrays, read_fleet
from support.tabletop import Tabletop


def clocked(x, y, devices, step="min"):
    """Each device has the same times. Minutes give no cycle and no trend."""
    rows = len(y) // devices
    frame = pd.DataFrame(x).add_prefix("x")
    frame["time"] = np.tile(pd.date_range("2020-01-06", periods=rows, freq=step), devices)
    return from_arrays(frame, y, np.arange(devices).repeat(rows))


def trained(tables, **options):
    return simulate(tables, Job(**options), World.instant())


def error_of(model, tables):
    each = {name: evaluate(model, table, name, as_is=False) for name, table in tables.items()}
    return of_the_fleet(model, each)["error"]


def test_the_errors_are_those_of_ridge_fits_to_the_rows_before_each_block():
    random = np.random.default_rng(0)
    x = random.normal(size=(4, 100, 3))
    y = 50 + x @ [30, -10, 0] + random.normal(size=(4, 100)) * np.linspace(1, 20, 100)
    options = {"regularizer": "local", "scale": "center"}

    result = trained(clocked(x.reshape(-1, 3), y.ravel(), 4), **options).result()

    ridge = Ridge(2 * 100 * result["job"]["lam"], fit_intercept=False)
    design = np.dstack([x - x.mean(axis=(0, 1)), np.ones((4, 100))])
    squares, naive = np.empty((2, 4, 3, 10))
    for device, block in np.ndindex(4, 3):
        rows, targets, start = design[device], y[device] - y.mean(), 70 + 10 * block
        later = slice(start, start + 10)
        predicted = ridge.fit(rows[:start], targets[:start]).predict(rows[later])
        squares[device, block] = (predicted - targets[later]) ** 2
        naive[device, block] = (targets[:start].mean() - targets[later]) ** 2
    assert result["validation"]["rows"] == squares.size
    assert result["naive_error"] == pytest.approx(np.sqrt(naive.mean(axis=(1, 2))).mean(), 1e-5)
    wanted = np.sqrt(squares.mean(axis=(1, 2))).mean(), *np.sqrt(squares.mean(axis=2)).mean(axis=0)
    assert (result["validation_error"], *result["validation"]["blocks"]) == pytest.approx(
        wanted, 0.01
    )


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_the_error_is_in_the_users_units_where_devices_differ_in_size(model):
    random, sizes = np.random.default_rng(0), np.geomspace(1, 1000, 6)
    x = random.normal(size=(6 * 300, 2))
    y = sizes.repeat(300) * (100 + 3 * x[:, 0] + random.normal(size=len(x)))

    result = trained(clocked(x, y, 6), model=model).result()

    assert result["tuning_measure"] == "typical block's rescaled RMSE"
    assert result["validation_error"] == pytest.approx(sizes.mean(), 0.25)
    assert result["naive_error"] == pytest.approx(10**0.5 * sizes.mean(), 0.25)
    assert result["quality"]["level"] == "good" and "3 blocks" in result["quality"]["detail"]


def test_noise_is_no_better_than_the_mean_and_nothing_is_said_of_an_untuned_job():
    random = np.random.default_rng(0)
    tables = from_arrays(
        random.normal(size=(900, 3)), random.normal(size=900), np.arange(900) // 150
    )

    tuned, given = trained(tables).result(), trained(tables, lam=1.0).result()

    assert "no better than always giving each device's mean" in tuned["quality"]["headline"]
    assert tuned["quality"]["level"] == "warning" and tuned["validation"]["blocks"] == []
    assert given["validation_error"] is given["naive_error"] is given["quality"] is None


def test_a_lucky_gain_on_few_rows_is_seldom_called_good():
    levels = []
    for random in map(np.random.default_rng, range(24)):
        x, y = random.normal(size=(80, 3)), random.random(80) < 0.5
        result = trained(
            from_arrays(x, y, np.arange(80) % 2), lam=0.01, test_fraction=0.25
        ).result()
        levels += [result["quality"]["level"]] * (result["test_error"] < result["naive_error"])

    assert len(levels) > 2 and set(levels) == {"warning"}


@pytest.mark.parametrize("rare", ["fault", "stall"])
def test_a_rare_class_that_is_never_found_is_named(rare):
    random = np.random.default_rng(0)
    labels = np.where(random.random(600) < 0.05, rare, "ok")

    result = trained(from_arrays(random.normal(size=(600, 2)), labels, np.arange(600) % 3)).result()

    assert f"It finds 0 of {np.sum(labels == rare)} rows of '{rare}'" in result["quality"]["detail"]
    assert result["validation_error"] == result["naive_error"] > 0


def test_a_fold_of_few_rows_tells_nothing_of_its_labels():
    def naive_error(swapped):
        x, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60.0) % 7 + 0.5
        y[swapped] = y[swapped[::-1]]
        top = Tabletop(clocked(x, y, 2), Job(scale="standard"), min_rows=10)
        return top.run().result()["naive_error"]

    # Both rows are in blocks of three, and each block's model has both of them or neither.
    assert naive_error([27, 28]) == pytest.approx(naive_error([0, 0]))
    y = np.arange(60.0) % 7 + 0.5
    assert naive_error([0, 0]) == pytest.approx(np.mean(y.reshape(2, 30).std(axis=1)), 0.02)


def seasons(weeks, seed=0):
    """Weekly sales that rise sharply once a year."""
    random, week = np.random.default_rng(seed), np.arange(weeks)
    season = 300 * np.exp(-(((week % 52.18 - 47) / 2.5) ** 2)) + 60 * np.sin(
        week / 52.18 * 4 * np.pi
    )
    y = 1000 + season + random.normal(size=(10, weeks)) * 20
    return clocked(random.normal(size=(y.size, 2)), y.ravel(), 10, "7D")


def part(tables, rows):
    return {name: table.take(np.array(rows)) for name, table in tables.items()}


@pytest.mark.parametrize("fraction", [0.25, 0.6])
def test_asking_for_a_test_error_leaves_the_delivered_model_as_good(fraction):
    past, later = (part(seasons(160), rows) for rows in (range(108), range(108, 160)))

    plain, tested = trained(past), trained(past, test_fraction=fraction)

    assert error_of(tested.model(), later) < 1.05 * error_of(plain.model(), later) < 35
    assert tested.result()["tuned_again"] and "tuned_again" not in plain.result()


def rising(days):
    random = np.random.default_rng(0)
    x = random.normal(size=(5 * days, 2))
    y = 5 * x[:, 0] + 0.1 * np.tile(np.arange(days), 5) + random.normal(size=len(x)) * 2
    return clocked(x, y, 5, "D")


@pytest.mark.parametrize("days", [250, 300, 340])
@pytest.mark.parametrize("fraction", [0, 0.25])
def test_a_trend_is_found_though_a_strong_penalty_is_best_without_it(days, fraction):
    past, later = (part(rising(400), rows) for rows in (range(days), range(days, days + 50)))

    assert error_of(trained(past, test_fraction=fraction).model(), later) < 2.5


def test_trees_learn_the_newest_rows_though_those_are_the_test():
    past, later = (part(rising(330), rows) for rows in (range(300), range(300, 330)))

    plain, tested = (trained(past, model="trees", test_fraction=each) for each in (0, 0.25))

    assert error_of(tested.model(), later) < 1.15 * error_of(plain.model(), later) < 5


def test_the_test_rows_choose_nothing_of_the_model_that_they_score():
    tables = part(seasons(108), range(108))
    spoiled = {
        name: replace(table, target=np.append(table.target[:90], table.target[:89:-1]))
        for name, table in tables.items()
    }

    one, other = (trained(each, test_fraction=0.25) for each in (tables, spoiled))

    assert one.training.plan.stage.tested == other.training.plan.stage.tested
    assert one.trials == other.trials and one.job != other.job


@pytest.mark.parametrize("rows", [1, 3, 11])
@pytest.mark.parametrize("model", ["linear", "auto"])
def test_a_device_with_hardly_any_history_gets_a_model(rows, model):
    tables = dict(list(seasons(60).items())[:3])
    tables["0"] = tables["0"].take(np.arange(rows))

    done = trained(tables, model=model, folds=3)

    assert done.converged and error_of(done.model(), part({"0": tables["0"]}, range(rows))) < 100


def board(*candidates, rows=10_000):
    return Scoreboard(dict(enumerate(map(np.array, candidates))), rows, 3, classes=False)


@pytest.mark.parametrize(
    ("richer", "clear"),
    [
        ([0.9, 0.95, 0.8], True),
        ([0.3, 1.05, 1.02], False),  # All of its gain is in one block.
        ([1.01, 0.7, 0.7, 0.7, 0.7], False),  # It has stopped gaining.
        ([0.998, 0.998, 0.998], False),
    ],
)
def test_a_richer_model_must_gain_throughout_the_blocks_of_time(richer, clear):
    scores = np.outer(richer, [1, 2, 3])

    assert board(scores, np.ones_like(scores) * [1, 2, 3]).clearly_beats(0, 1) == clear


@pytest.mark.parametrize(("rows", "clear"), [(100, False), (10_000, True)])
def test_one_devices_gain_is_clear_only_on_many_rows(rows, clear):
    assert board([[1, 1, 1, 0.6]], [[1, 1, 1, 1]], rows=rows).clearly_beats(0, 1) == clear


def test_one_wild_season_does_not_outvote_the_others():
    means = board([[1], [1], [15]], [[2], [2], [10]]).means

    assert means[0] < means[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"test_fraction": 0.25}, {"test_fraction": 0.25, "compare": True}, {"model": "auto"}],
    ids=str,
)
def test_stores_keep_their_model_whatever_is_asked(shared, options):
    train, later = (read_fleet(shared / "league/stores" / each) for each in ("train", "test"))

    assert error_of(trained(train, **options).model(), later) <= 62_500


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["phones", "pockets", "stores", "reviews", "wrists", "clinics", "homes", "air", "hourly"],
)
def test_auto_is_no_worse_than_the_default_on_the_league(shared, name):
    folder, parts, reading = shared / "league" / name, ("train", "test"), {}
    if name == "clinics":
        reading = {"columns": folder / "columns.toml"}
    if name == "hourly":
        parts, reading = ("train.csv.gz", "test.csv.gz"), {"device_column": "series"}
    train, later = (read_fleet(folder / each, **reading) for each in parts)
    window = {"phones": "128", "wrists": "2.5s"}.get(name)

    default, auto = (trained(train, window=window, model=each) for each in ("linear", "auto"))

    assert error_of(auto.model().as_is, later) <= 1.03 * error_of(default.model().as_is, later)

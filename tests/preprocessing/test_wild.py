"""A few wild cells spoil no model, and a column that is merely heavy-tailed loses nothing."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedmocha.core.job import Job
from fedmocha.device_agent.dataset import Dataset, rows_for, summaries_of
from fedmocha.preprocessing.guards import column_limits, never_negative, sampling_steps
from fedmocha.preprocessing.schema import agree
from fedmocha.protocol.outline import Welcome, Wild
from fedmocha.protos.codec import encode
from fedmocha.storage.model_file import read_model, write_model
from fedmocha.storage.model_json import to_json
from fedmocha.tables.arrays import table_of
from support.private import declared, draw
from support.tables import run_of, stream
from support.tabletop import Tabletop

DAY = 86_400
START = 1_709_510_400  # 4 March 2024.
WELCOME = Welcome(0, 0.0, None, "auto", True, True, salt=1)
MODELS = {
    "center": {"lam": 1e-3, "scale": "center", "trend": True},
    "standard": {"lam": 1e-3, "scale": "standard", "trend": True},
    "none": {"lam": 1e-3, "scale": "none", "trend": True},
    "rank": {"lam": 1e-3, "scale": "rank", "trend": True},
    "rbf": {"lam": 1e-3, "kernel": "rbf", "components": 64, "width": 2.0, "trend": True},
    "trees": {"model": "trees", "max_rounds": 8},
}


def days(random, rows, first=0):
    """A quantity that follows a temperature, a count, a vector and the date, with little noise."""
    day = first + np.arange(rows)
    x = pd.DataFrame({"temp": random.normal(21, 3, rows), "count": random.poisson(6, rows) * 1.0})
    x["vector[0]"], x["vector[1]"] = random.normal(size=(2, rows))
    x["time"] = START + DAY * day * 1.0
    y = x.temp + x["count"] / 2 + x["vector[1]"] + day / 20 + random.normal(0, 0.5, rows)
    return x, y.to_numpy(copy=True)


def written(x):
    return x.assign(time=pd.to_datetime(x.time, unit="s").dt.strftime("%Y-%m-%d %H:%M:%S"))


def fleet_of(pairs, form=lambda x: x, **options):
    return {f"d{t}": table_of(form(x), y, **options) for t, (x, y) in enumerate(pairs)}


def errors(model, fleet):
    """Each device's root mean square error."""
    misses = (model.scores(table, name)[0] - table.target for name, table in fleet.items())
    return np.array([np.sqrt(np.mean(each**2)) for each in misses])


def spoil(pair, column, random, share=0.02):
    """With glitches of one kind, drawn at random."""
    x, y = pair[0].copy(), pair[1].copy()
    rows = random.choice(len(y), max(round(share * len(y)), 1), replace=False)
    if column == "time":
        cells = random.choice([7, 946_684_800, 4_102_444_800]) + random.integers(60)
    else:
        sizes = random.choice([-1, 1], len(rows)) * 10 ** random.uniform(2.7, 9, len(rows))
        cells = [sizes, 4_294_967_295, -127, 865.2][random.integers(4)]
    if column:
        x.loc[rows, column] = cells
    else:
        y[rows] = cells
    return x, y


def dataset_of(table, **terms):
    welcome = replace(WELCOME, **terms)
    return Dataset(rows_for(table, welcome), welcome, 0, "a")


def summary_of(table, **terms):
    return summaries_of([dataset_of(table, **terms)], replace(WELCOME, **terms), [None])[0]


def notes_of(run):
    return [" ".join(each["notes"]) for each in run.result()["devices"]]


@pytest.mark.parametrize(("seed", "model"), list(enumerate(MODELS)))
def test_two_percent_of_wild_cells_cost_no_device_a_tenth_and_are_named(seed, model):
    random = np.random.default_rng(seed)
    form = written if seed % 2 else lambda x: x
    columns = ["temp", "count", "vector[1]", "time", ""]
    pairs = [days(random, 150) for _ in columns]
    later = fleet_of([days(random, 150) for _ in columns], form)
    clean = errors(run_of(fleet_of(pairs, form), **MODELS[model]).model(), later)
    spoiled = [spoil(pair, column, random) for pair, column in zip(pairs, columns, strict=True)]
    run = run_of(fleet_of(spoiled, form), **MODELS[model])
    assert (errors(run.model(), later) < 1.1 * clean).all()
    for column, note in zip(columns, notes_of(run), strict=True):
        assert f": 3 cells in {repr(column) if column else 'the target'} (" in note
        assert "other units" not in note


@pytest.mark.parametrize("rows", [7, 12, 50, 400, 6_000])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_exactly_the_wild_rows_are_set_aside_on_a_device_of_any_size(rows, form):
    random = np.random.default_rng(rows)
    for _ in range(5):
        x = np.c_[
            random.normal(21, 3, rows),
            random.exponential(size=rows),
            random.integers(2, size=rows),
            random.poisson(0.5, rows),
        ]
        y = x[:, 0] + random.normal(size=rows)
        wild = random.choice(rows, max(rows // 50, 1), replace=False)
        column = random.integers(4)
        x[wild, column] = random.choice([-1, 1]) * 10 ** random.uniform(8, 12, len(wild))
        dataset = dataset_of(table_of(form(x), y))
        (summary,) = summaries_of([dataset], WELCOME, [None])
        assert dataset.train.tolist() == sorted({*range(rows)} - {*wild})
        assert summary.wild == (Wild(f"x{column}", len(wild)),)
        assert summary.means == pytest.approx(np.delete(x, wild, axis=0).mean(axis=0), rel=1e-5)


@pytest.mark.parametrize("model", ["center", "rank", "trees"])
def test_classes_are_learned_from_the_other_cells_of_a_row_with_a_wild_one(model):
    random = np.random.default_rng(0)
    pairs, later = ([days(random, rows) for _ in range(3)] for rows in (200, 2_000))
    pairs, later = (
        [
            (x.drop(columns="time"), x.temp + x["count"] + random.normal(0, 2, len(x)) > 27)
            for x, _ in each
        ]
        for each in (pairs, later)
    )

    def mistakes(run):
        scores = (run.model().scores(table_of(x, None), f"d{t}") for t, (x, _) in enumerate(later))
        return np.array([np.mean((s[0] > 0) != y) for s, (_, y) in zip(scores, later, strict=True)])

    clean = run_of(fleet_of(pairs), **MODELS[model])
    run = run_of(fleet_of(spoil(pair, "temp", random) for pair in pairs), **MODELS[model])
    assert (mistakes(run) < 1.1 * mistakes(clean)).all()
    assert [each.rows for each in run.devices.values()] == [200] * 3
    assert all("4 cells in 'temp'" in note for note in notes_of(run))


def test_a_device_at_its_least_rows_keeps_the_row_and_empties_the_cell():
    x, y = days(np.random.default_rng(0), 10)
    x.loc[3, "temp"] = 4_294_967_295
    dataset = Dataset(table_of(x, y), WELCOME, 10, "a")
    assert dataset.train is None and np.isnan(dataset.table.column("temp")[3])


def test_a_burst_within_one_class_is_wild_and_does_not_hide_a_code():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1_000, 2)), np.repeat(list("abcde"), 200)
    x[410:430, 0], x[::9, 1], x[500, 1] = 80, -9999, 4_294_967_295
    summary = summary_of(table_of(x, y))
    assert summary.wild == (Wild("x0", 20), Wild("x1", 1))
    assert abs(summary.means).max() < 0.2


@pytest.mark.parametrize("rows", [30, 250])
def test_what_is_unique_to_every_row_bears_no_target_out(rows):
    x, y = days(np.random.default_rng(0), rows)
    wild = np.arange(7, rows, 50)
    y[wild] = -127
    for features in (written(x), np.eye(rows), sparse.eye_array(rows, format="csr")):
        assert summary_of(table_of(features, y)).wild == (Wild("", len(wild)),)


def test_a_category_bears_out_the_far_targets_that_it_causes():
    x, y = days(np.random.default_rng(0), 200)
    holiday = np.arange(200) % 80 == 7
    table = table_of(written(x).assign(day=np.where(holiday, "holiday", "work")), y + 300 * holiday)
    assert not summary_of(table).wild


def test_one_code_in_a_column_and_the_target_at_once_is_wild():
    x, y = days(np.random.default_rng(0), 200)
    x.loc[[20, 90], "temp"] = y[[20, 90]] = -127
    assert summary_of(table_of(x, y)).wild == (Wild("", 2),)


TAILS = {
    "lognormal": lambda random, rows: random.lognormal(0, 2, rows),
    "pareto": lambda random, rows: random.pareto(1.2, rows),
    "both tails": lambda random, rows: random.standard_t(2, rows),
    "counts": lambda random, rows: random.negative_binomial(0.3, 0.05, rows),
    "mostly zeros": lambda random, rows: (
        (random.random(rows) < 0.04) * random.lognormal(3, 1, rows)
    ),
    "rare flag": lambda random, rows: (random.random(rows) < 0.01) * 500,
    "storms": lambda random, rows: random.normal(size=rows) + 60 * (np.arange(rows) % 67 == 9),
    "growth": lambda random, rows: np.exp(np.arange(rows) * 12 / rows),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_heavy_tail_that_the_target_follows_is_believed_in_training_and_in_use(tail, form):
    random = np.random.default_rng(0)
    for rows in (40, 300):
        columns = [np.c_[TAILS[tail](random, rows), random.normal(size=rows)] for _ in range(7)]
        tables = [table_of(form(x), x.sum(axis=1) + random.normal(size=rows)) for x in columns]
        summaries = {f"d{t}": summary_of(table) for t, table in enumerate(tables[:5])}
        assert [each.rows for each in summaries.values()] == [rows] * 5
        schema = agree(summaries, "auto", rescale=False).schema
        assert not column_limits(schema).outside(np.vstack(columns)).any()


@pytest.mark.parametrize("rows", [60, 1_000])
@pytest.mark.parametrize("in_order", [False, True])
def test_a_rare_class_with_a_large_signal_is_learned(rows, in_order):
    random, pairs = np.random.default_rng(0), []
    for _ in range(4):
        y = np.arange(rows) < rows // 60
        y = y if in_order else random.permutation(y)
        pairs.append((np.c_[random.normal(size=rows) + 200 * y, random.normal(size=rows)], y))
    run = run_of(fleet_of(pairs), lam=1e-3)
    x, y = pairs[0]
    assert not any(notes_of(run))
    assert ((run.model().scores(table_of(x, None), "d0")[0] > 0) == y).all()


def test_no_class_is_wild_for_its_number():
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = np.where(np.arange(300) < 9, 99, np.arange(300) % 3)
    for terms in ({}, {"target": "classes"}, {"positive": "99"}):
        assert summary_of(table_of(x, y), **terms).rows == 300


@pytest.mark.parametrize("form", [written, lambda x: x])
def test_rows_after_a_long_pause_are_not_wild(form):
    x, y = days(np.random.default_rng(0), 100)
    x["time"] = START + 3_600 * np.arange(100.0) + 400 * DAY * (np.arange(100) >= 97)
    assert not summary_of(table_of(form(x), y)).wild


def test_a_declaration_overrules_the_rule():
    x, y = days(np.random.default_rng(0), 100)
    x.loc[[5, 50], "temp"], x.loc[7, "count"], y[9] = 865.2, -1, 4_000
    x.loc[30, "time"] = 946_684_800
    assert {each.name for each in summary_of(table_of(x, y)).wild} == {"temp", "time", ""}
    columns = {
        "temp": {"range": [-50, 1_000]},
        "count": {"range": [0, 100]},
        "time": {"kind": "time", "range": ["1999-01-01", "2030-01-01"]},
        "label": {"kind": "number"},
    }
    table = table_of(x, y, columns=columns)
    assert summary_of(table).wild == (Wild("count", 1),)
    limits = column_limits(run_of({"a": table, "b": table}, lam=0.1).model().schema)
    assert np.array(limits)[:, :2].T.tolist() == [[-50, 1_000], [0, 100]]


@pytest.mark.parametrize("model", MODELS)
def test_a_stored_model_reads_a_wild_cell_as_an_empty_one(tmp_path, model):
    random = np.random.default_rng(0)
    fleet = fleet_of([days(random, 60) for _ in range(3)])
    write_model(tmp_path / "model.npz", run_of(fleet, **MODELS[model]).model())
    stored, (x, _) = read_model(tmp_path / "model.npz"), days(random, 4)

    def scores(**cells):
        return stored.scores(table_of(x.assign(**cells), None), "d0")[0].tolist()

    assert scores(temp=[-9999, -127, 865.2, 4_294_967_295]) == scores(temp=np.nan) != scores()
    assert scores(time=[0, 946_684_800, 4_102_444_800, START]) == scores(
        time=[np.nan] * 3 + [START]
    )
    low, high = to_json(stored, "d0")["inputs"][0]["range"]
    assert scores(temp=[low - 1, high + 1] * 2) == scores(temp=np.nan) != scores(temp=high)


def test_sparse_rows_read_a_wild_cell_as_an_empty_one():
    random = np.random.default_rng(0)
    x = random.poisson(0.5, (200, 6)) * 1.0
    model = run_of(fleet_of([(x, x[:, 0] + random.normal(size=200))], sparse.csr_array)).model()
    rows = sparse.csr_array([[cell, 1, 0, 0, 0, 2] for cell in (1e9, np.nan, 3)])
    wild, empty, sound = model.scores(table_of(rows, None), "d0")[0]
    assert wild == empty and sound == pytest.approx(
        [3, 1, 0, 0, 0, 2] @ model.coef[0] + model.intercept[0]
    )


def test_a_trend_that_goes_on_rising_is_followed_for_years():
    random = np.random.default_rng(0)

    def metered(first):
        x, y = days(random, 100, first)
        meter = 5 * (first + np.arange(100)) + random.normal(0, 30, 100)
        return x.assign(meter=meter), y + meter / 10

    model = run_of(fleet_of([metered(0) for _ in range(4)]), lam=1e-6, trend=True).model()
    later = fleet_of([metered(3_000)])
    assert errors(model, later)[0] < 0.01 * later["d0"].target.mean()


def test_wild_cells_that_arrive_later_are_named_and_cost_nothing():
    random = np.random.default_rng(0)
    columns, job = ["temp", "time", ""], Job(lam=1e-3, trend=True)
    pairs = [days(random, 150) for _ in columns]
    later = fleet_of([days(random, 150, 50) for _ in columns])
    clean = errors(run_of(fleet_of(pairs), lam=1e-3, trend=True).model(), later)
    top = Tabletop(fleet_of((x[:100], y[:100]) for x, y in pairs), job, continual=True)
    top.run()
    for (x, y), column in zip(pairs, columns, strict=True):
        if column:
            x.loc[[110, 130, 149], column] = 7 if column == "time" else 4_294_967_295
        else:
            y[[110, 130, 149]] = 4_294_967_295
    coordinator = top.give(fleet_of(pairs))
    assert (errors(coordinator.model(), later) < 1.1 * clean).all()
    assert all("3 cells in" in " ".join(each.notes) for each in coordinator.devices.values())


@pytest.mark.parametrize("late", [False, True])
def test_a_device_whose_honest_cells_outgrow_the_range_gets_its_own(late):
    random = np.random.default_rng(0)
    pairs = [days(random, 300) for _ in range(4)]
    x, y = pairs[3]
    x.loc[[250, 270, 290], "temp"] += 70
    y[[250, 270, 290]] += 70
    first = fleet_of((x[:200], y[:200]) for x, y in pairs[: 4 - late])
    top = Tabletop(first, Job(lam=1e-3, trend=True, fixed_columns=True), continual=True)
    top.run()
    if late:
        top.join("d3", table_of(x, y))
    for model in (top.give({"d3": table_of(x, y)}).model(), top.agents["d3"].model):
        assert errors(model, {"d3": table_of(x, y)})[0] < 1


def test_a_stream_is_cleaned_before_its_windows_are_cut():
    frame = stream(2_000)
    frame["time"] += START
    spoiled, rows = frame.copy(), np.random.default_rng(0).choice(2_000, 45, replace=False)
    spoiled.loc[rows[:40], "x"], spoiled.loc[rows[40:], "time"] = 4_294_967_295, 0
    clean, summary = (
        summary_of(table_of(each.drop(columns="label"), each.label), window="32")
        for each in (frame, spoiled)
    )
    assert {each.name: each.cells for each in summary.wild} == {"x": 40, "time": 5}
    assert summary.rows == clean.rows and summary.step == 0.02
    at = [clean.names.index(name) for name in ("x:mean", "x:q95", "x:log_sd")]
    assert summary.means[at] == pytest.approx(clean.means[at], abs=0.03)
    schema = agree({"a": summary, "b": replace(clean, step=0.04)}, "auto")
    assert column_limits(schema.schema).high.max() < 20
    assert sampling_steps(schema.schema) == (0.02, 0.04)
    assert sampling_steps(replace(schema.schema, scaling=schema.scaling["b"])) == (0.04, 0.04)


def test_a_device_in_other_units_has_ranges_and_a_sign_of_its_own():
    random = np.random.default_rng(0)
    pairs = [days(random, 60) for _ in range(4)]
    pairs[3] = pairs[3][0].assign(temp=pairs[3][0].temp * 1_000), pairs[3][1] * 100 - 2_500
    model = run_of(fleet_of(pairs), lam=1e-3).model()
    usual, odd = (model.transform_of(name).schema for name in ("d0", "d3"))
    assert column_limits(usual).high[0] < 200 and column_limits(odd).high[0] > 50_000
    assert never_negative(usual) and not never_negative(odd)


def test_a_slope_is_in_other_units_only_with_its_channel():
    frame = stream(1_000)
    usual = summary_of(table_of(frame.drop(columns="label"), frame.label), window="32")

    def rescaled(*features):
        spreads = usual.spreads * np.where(np.isin(usual.names, features), np.float32(20), 1)
        fleet = {"a": usual, "b": usual, "odd": replace(usual, spreads=spreads)}
        scaling = agree(fleet, "auto").scaling.get("odd")
        return [usual.names[i] for i in scaling.columns] if scaling else []

    assert rescaled("x:slope") == []
    assert rescaled("x:mean", "x:slope", "y:slope") == ["x:mean", "x:slope"]


def test_one_negative_target_or_a_declared_range_lets_predictions_be_negative():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 2))
    counts = random.poisson(np.exp(1 + x[:, 0])) + 0.5

    def guarded(*targets, **options):
        fleet = fleet_of([(x, each) for each in targets], **options)
        return run_of(fleet, lam=0.1).model().schema.never_negative

    assert guarded(counts, counts) and not guarded(counts, np.append(counts[1:], -1))
    assert not guarded(counts, counts, columns={"label": {"range": [-10, 500]}})


def test_ranges_and_times_do_not_move_with_one_cell():
    """Of 40 tables that differ in their outermost cell and last time, most send the same."""
    x, y = days(np.random.default_rng(0), 100)
    sent = set()
    for step in range(40):
        x.loc[99, ["temp", "time"]] = 28 + step / 20, START + 99 * DAY + 1_800 * step
        summary = summary_of(table_of(x, y))
        sent.add((summary.ranges.tobytes(), summary.times))
    assert len(sent) <= 3


def test_a_few_cells_among_zeros_give_no_range():
    x, y = days(np.random.default_rng(0), 100)
    summary = summary_of(table_of(x.assign(temp=(np.arange(100) < 4) * 48_213.25), y))
    assert summary.ranges.reshape(2, -1)[:, 0].tolist() == [0, 0]


def test_a_wide_tables_ranges_take_under_a_byte_an_end():
    x = np.random.default_rng(0).normal(size=(200, 500))
    summary = summary_of(table_of(x, x[:, 0] > 0))
    without = replace(summary, ranges=summary.ranges[:0])
    assert len(encode(summary)) - len(encode(without)) < 2 * 500


def test_a_private_fleet_has_no_guards():
    fleet = {f"d{t}": declared("quantity", *draw("quantity", 200, t)) for t in range(2)}
    model = run_of(fleet, epsilon=5.0).model()
    assert column_limits(model.schema) is None and not model.scaling
    assert not (model.schema.never_negative or model.schema.unshared or model.schema.sole)


def test_a_failed_loggers_row_does_not_bear_itself_out():
    x, y = days(np.random.default_rng(0), 100)
    x.loc[40, "temp"], y[40] = -127, 0
    assert "temp" in {each.name for each in summary_of(table_of(x, y)).wild}
    x.loc[40, "temp"], y[40] = 300, 305
    assert not summary_of(table_of(x, y)).wild


def test_a_slipped_decimal_is_wild_among_seasonal_peaks():
    x, _ = days(np.random.default_rng(0), 110)
    y = np.random.default_rng(1).normal(1500, 60, 110)
    y[[47, 51, 99, 103]] = 2000, 2400, 2050, 2300
    assert not summary_of(table_of(x, y)).wild
    y[20] *= 10
    assert summary_of(table_of(x, y)).wild == (Wild("", 1),)


def test_a_clock_that_jumps_by_years_at_the_end_is_wild():
    x, y = days(np.random.default_rng(0), 200)
    x.loc[197:, "time"] += 5 * 365 * DAY
    assert summary_of(table_of(x, y)).wild == (Wild("time", 3),)


def test_a_rare_flag_has_a_range():
    x, y = days(np.random.default_rng(0), 200)
    x["alarm"] = np.isin(np.arange(200), [3, 90, 150]) * 1.0
    model = run_of({"d": table_of(x, y + 10 * x.alarm.to_numpy())}, lam=1e-3).model()
    glitch, empty = (table_of(x[:1].assign(alarm=cell), None) for cell in (255.0, np.nan))
    assert model.scores(glitch) == pytest.approx(model.scores(empty))


def test_without_scaling_only_a_cell_that_is_very_far_out_is_wild():
    x, y = days(np.random.default_rng(0), 200)
    x.loc[5, "temp"], x.loc[9, "count"] = 100, 65_000
    welcome = replace(WELCOME, unscaled=True)
    (summary,) = summaries_of([Dataset(table_of(x, y), welcome, 0, "d")], welcome, ["d"])
    assert summary.wild == (Wild("count", 1),)


@pytest.mark.parametrize("seed", range(4))
def test_glitches_of_many_sizes_are_no_heavy_tail(seed):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(2_000, 2)), random.lognormal(4, 0.8, 2_000)
    assert not summary_of(table_of(x, y)).wild
    y[random.choice(2_000, 40, replace=False)] = random.integers(65_536, size=40)
    summary = summary_of(table_of(x, y))
    assert 36 <= summary.wild[0].cells <= 42 and summary.target_spread < 110

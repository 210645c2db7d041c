import json
import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedmocha.coordinator.watch import cache
from fedmocha.coordinator.watch.metrics import MOST_DEVICES, exposition
from fedmocha.coordinator.watch.relations import MAP_ROWS, relationship_map
from fedmocha.coordinator.watch.trend import trend
from fedmocha.core.job import Job
from fedmocha.core.relationships import Relationships
from fedmocha.data.table import Table
from fedmocha.protocol.outline import Features
from fedmocha.protos.plain import plain
from fedmocha.simulation.fleet import simulate
from support.runs import device, history_of, record, scores, views_of, weightless


def fleet_of(rows, **facts):
    """From a name for each device to its timeline and what else is known about it."""
    devices = [device(name, i, **known) for i, (name, (_, known)) in enumerate(rows.items())]
    rounds = zip(*(letters for letters, _ in rows.values()), strict=True)
    return views_of(devices, [record(i + 1, "".join(r)) for i, r in enumerate(rounds)], **facts)


def test_devices_are_listed_worst_first_with_the_cause():
    views = fleet_of(
        {
            "fine": ("rrrrrrrr", {}),
            "hiccup": ("rrmrrrrr", {"missed_rounds": 1}),
            "weak": ("pppppprp", {"passes": 0.4}),
            "far": ("mlmlmlmm", {"round_trip": 1.8, "work_seconds": 0.1, "silence": 2}),
            "busy": ("mmmmmmmm", {"round_trip": 0.1, "work_seconds": 20, "silence": 15}),
            "lossy": ("rmmrmrmr", {"missed_rounds": 4}),
            "frozen": ("lmmmmmmm", {"missed_rounds": 7, "work_seconds": 1.5, "silence": 7}),
            "killed": ("rrrrrrrm", {"connected": False, "last_round": 7}),
            "tiny": ("........", {"standing": "held-back"}),
            "new": ("........", {"last_round": None}),
        }
    )

    status = views.status(limit=100)

    assert [(each.name, each.state, each.reason) for each in status.devices] == [
        ("killed", "offline", "disconnected; last replied in round 7"),
        ("frozen", "missing", "missed 8 of the last 8 rounds"),
        ("lossy", "missing", "missed 4 of the last 8 rounds"),
        ("far", "late", "slow link, with 1.8 s in transit"),
        ("busy", "late", "slow to compute, at 20 s a reply"),
        ("weak", "partial", "runs out of time after 0.4 passes over its rows"),
        ("tiny", "held-back", "has too few rows, or of too few classes; it still gets a model"),
        ("new", "ready", ""),
        ("hiccup", "ok", ""),
        ("fine", "ok", ""),
    ]
    assert status.health.level == "bad"
    assert status.health.headline == "1 offline, 2 missing, 2 late, of 10 devices"
    assert status.health.detail.startswith("killed: disconnected")


def test_a_device_that_was_refused_comes_before_the_healthy_ones():
    refused = {"standing": "joining", "connected": False, "last_error": "lacks the column 'x'"}

    status = fleet_of({"slow": ("pp", {}), "odd": ("..", refused)}).status(limit=1)

    assert status.devices[0].name == "odd"
    assert (status.health.level, status.health.detail) == ("warning", "odd: lacks the column 'x'.")


def test_pages_and_matches_cut_one_ranking():
    views = views_of([device(f"Phone-{i}", i, missed_rounds=i) for i in range(25)])

    page = views.status(offset=2, limit=3, match="pHONE-1")

    assert (page.device_count, page.matching_devices) == (25, 11)
    assert [each.name for each in page.devices] == ["Phone-18", "Phone-17", "Phone-16"]
    assert views.status(limit=1, match="phone-1 ").devices[0].name == "Phone-1"


def test_the_timeline_shows_the_worst_devices_and_counts_them_all():
    views = fleet_of({"a": ("rrr", {}), "b": (".pl", {}), "c": ("rmm", {"connected": False})})

    timeline = plain(views.history(devices=2).timeline)

    assert timeline["rows"] == [{"name": "b", "outcomes": ".pl"}, {"name": "c", "outcomes": "rmm"}]
    assert (timeline["replied"], timeline["missing"]) == ([2, 1, 1], [0, 1, 1])


def test_what_is_unknown_or_infinite_is_null():
    views = views_of([device("a", 0, last_round=None)], deadline=math.inf, primal=math.inf)

    status = json.loads(json.dumps(plain(views.status(limit=1)), allow_nan=False))

    assert [status[key] for key in ("gap", "deadline", "primal", "test_error")] == [None] * 4
    assert (status["round"], status["bytes_up"]) == (0, 1200)
    assert status["devices"][0]["last_round"] is status["devices"][0]["theta"] is None


def test_time_left_is_exact_for_a_geometric_descent_after_tuning_and_a_join():
    before = [record(i, gap=0.5**i, activity="tuning") for i in range(1, 6)]
    before += [record(i, gap=0.1 ** (i - 5)) for i in range(6, 10)]
    after = [record(i, gap=0.5 ** (i - 9)) for i in range(10, 16)]

    assert trend(history_of(before + after), 0.5**20).seconds_left == pytest.approx(14)


@pytest.mark.parametrize(
    ("records", "facts", "level", "headline"),
    [
        ([], {"phase": "waiting"}, "neutral", "Waiting for devices"),
        ([record(1, activity="tuning")], {}, "neutral", "Tuning"),
        ([record(1, gap=None)], {}, "neutral", "Training"),
        ([record(i, gap=10**-i) for i in (0, 1, 2)], {}, "good", "Converging, about 1 s left"),
        ([record(i, gap=0.1) for i in range(1, 62)], {}, "warning", "Stalled for 30 rounds"),
        ([record(i, "m") for i in (1, 2, 3)], {}, "bad", "No device is replying"),
        ([record(7)], {"phase": "finished"}, "warning", "Stopped short after 7 rounds"),
        ([record(1)], {"phase": "finished", "converged": True}, "good", "Converged in 1 round"),
    ],
)
def test_progress_is_judged(records, facts, level, headline):
    progress = views_of([device("a", 0)], records, **facts).status().progress

    assert (progress.level, progress.headline) == (level, headline)


def test_no_end_is_promised_while_the_proof_waits_for_an_absent_device():
    devices = [device("here", 0), device("gone", 1, connected=False)]

    status = views_of(devices, [record(i, "rm", gap=10**-i) for i in range(1, 6)]).status()

    assert status.progress.headline == "Held up by 1 absent device"
    assert not status.HasField("seconds_left")


def test_a_late_freeze_holds_training_up_while_the_gap_still_seems_to_fall():
    devices = [
        device("here", 0),
        device("frozen", 1, silence=9),
        device("dead", 2, connected=False),
    ]
    records = [record(i, "rrr" if i < 40 else "rmm", 0.9 ** min(i, 40)) for i in range(1, 48)]

    status = views_of(devices, records).status()

    assert status.progress.headline == "Held up by 2 absent devices"
    assert "'dead', 'frozen'" in status.progress.detail and not status.HasField("seconds_left")


def test_a_lost_reply_holds_nothing_up():
    views = fleet_of({"a": ("rrrr", {}), "b": ("rrrm", {"silence": 1})})

    assert views.status().progress.headline == "Training"


@pytest.mark.parametrize(
    ("letters", "facts", "headline"),
    [
        ("mmmmmrrrrr", {}, "2 devices on time"),
        ("mmmmmmmmmr", {"phase": "finished", "converged": True}, "2 devices on time"),
        ("mmmmmmmmmr", {"phase": "finished"}, "1 missing, of 2 devices"),
        (
            "rrrrrrrrrr",
            {"phase": "finished", "converged": True, "has_model": lambda each: each.name == "a"},
            "1 missing, of 2 devices",
        ),
    ],
)
def test_a_device_is_missing_only_while_that_matters(letters, facts, headline):
    views = fleet_of({"a": ("r" * 10, {}), "b": (letters, {})}, **facts)

    assert views.status().health.headline == headline


def test_a_trials_unknown_settings_go_into_its_label():
    mixed = {"model": "linear", "regularizer": "mixed", "lam": 0.3, "ridge": 0.003, "width": None}
    trials = [
        mixed | {"trend": False, "shared": 0.1, "error": 1.0},
        {"model": "trees", "lam": None},
    ]

    found = views_of(trials=trials).history().trials

    assert found[0].label == "linear, mixed, ridge 0.01 × lam, no trend, shared 0.1"
    assert found[1].label == "trees" and not found[1].HasField("lam")


@pytest.mark.parametrize(
    ("local", "shared", "level", "headline"),
    [
        (0.2, 0.4, "good", "50% less error than training alone"),
        (0.3, 0.101, "neutral", "A tie with one shared model"),
        (0.05, 0.4, "warning", "Worse than training alone"),
    ],
)
def test_federating_is_judged_against_the_better_baseline(local, shared, level, headline):
    baselines = {"local": scores(local), "global": scores(shared)}
    devices = [device("a", 0, test=scores(0.1), baselines=baselines)]
    devices.append(device("newcomer", 1, test=scores(0.9)))
    job = Job(loss="hinge", compare=True, test_fraction=0.2)

    status = views_of(devices, job=job, phase="finished").status()

    assert (status.benefit.level, status.benefit.headline) == (level, headline)
    assert (status.baselines[0].better, status.baselines[0].worse) == (local > 0.1, local < 0.1)


def clustered(count):
    rng = np.random.default_rng(0)
    clusters = rng.integers(3, size=count)
    factor = np.eye(3, 8)[clusters] + 0.1 * rng.normal(size=(count, 8))
    return clusters, Relationships(tuple(map(str, range(count))), False, np.zeros(count), factor)


@pytest.mark.parametrize("count", [30, 3000])
def test_the_map_keeps_clusters_together_and_finds_the_true_neighbours(count):
    clusters, relationships = clustered(count)

    rows = relationship_map(relationships).rows

    order = [int(row.name) for row in rows]
    assert len(set(order)) == min(count, MAP_ROWS)
    assert np.count_nonzero(np.diff(clusters[order])) == 2
    unit = relationships.factor / np.linalg.norm(relationships.factor, axis=1, keepdims=True)
    for own, row in zip(order, rows, strict=True):
        cosines = unit @ unit[own]
        assert row.similarity == pytest.approx(cosines[order], abs=1e-4)
        assert [int(each.name) for each in row.neighbours] == np.argsort(-cosines)[1:6].tolist()


def test_a_device_that_shares_a_task_has_the_neighbours_of_that_task():
    model = weightless(clustered(30)[1])
    devices = [device("a", 0), device("outside", 1)]
    views = views_of(devices, job=Job(tasks={"a": "4"}), model=lambda: model)

    inside, outside = views.details(devices)

    expected = next(row for row in relationship_map(model.relationships).rows if row.name == "4")
    assert [each.name for each in inside.neighbours] == [each.name for each in expected.neighbours]
    assert not outside.neighbours


def test_a_large_fleets_errors_are_sampled_with_both_ends():
    views = views_of([device(str(i), i, test=scores(i / 1000)) for i in range(1000)])

    errors = [each.test_error for each in views.errors()]

    assert len(errors) == 60 and (errors[0], errors[-1]) == (0.999, 0)
    assert errors == sorted(errors, reverse=True)


def test_a_costly_view_is_kept_in_proportion_to_its_cost(monkeypatch):
    clock = SimpleNamespace(now=0.0, computed=0)

    def compute():
        clock.now += 0.01
        clock.computed += 1

    monkeypatch.setattr(
        cache, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now)
    )
    view = cache.Rationed(compute)
    while clock.now < 100:
        view.get("training")
        clock.now += 0.01
    assert clock.computed == pytest.approx(100 * cache.SHARE_OF_TIME / 0.01, abs=1)

    before = clock.computed
    view.get("finished")
    assert clock.computed == before + 1


def scrape(views):
    families = text_string_to_metric_families(exposition(views).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_hold_the_status_and_keep_names_as_text():
    name = 'a"} 9 \\n'

    metrics = scrape(fleet_of({name: ("rm", {"missed_rounds": 1}), "b": ("rr", {})}))

    assert metrics["fedmocha_rounds_total",] == 2
    assert metrics["fedmocha_duality_gap",] == 0.1
    assert metrics["fedmocha_phase", "training"] == metrics["fedmocha_devices", "missing"] == 1
    assert metrics["fedmocha_device_missed_rounds_total", name] == 1
    assert ("fedmocha_test_error",) not in metrics


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[3] / "docs" / "watching.md").read_text(encoding="utf-8")

    names = re.findall(r"# TYPE fedmocha_(\w+)", exposition(views_of()).decode())

    assert len(names) > 20 and not set(names) - set(re.findall(r"`(\w+)", manual))


def test_a_large_fleet_exports_totals_only():
    metrics = scrape(views_of([device(str(i), i) for i in range(MOST_DEVICES + 1)]))

    assert metrics["fedmocha_connected_devices",] == MOST_DEVICES + 1
    assert not any(name.startswith("fedmocha_device_") for name, *_ in metrics)


def test_columns_are_weighed_in_standard_deviations_whatever_the_scale():
    x = np.random.default_rng(0).normal(size=(400, 3)) * [100, 1, 0.01]
    y = x @ [0.01, -3, 200]
    tables = {f"d{i}": Table(x[i::2], ("big", "mid", "small"), y[i::2]) for i in range(2)}
    scaled = simulate(tables, Job(regularizer="mean", lam=1e-3)).model()
    weights = np.append(scaled.coef, scaled.intercept[:, None], axis=1)[:, None]

    for model in (scaled, replace(scaled, weights=weights, features=Features("none"))):
        columns = views_of(model=lambda model=model: model).insights().columns

        assert [each.name for each in columns] == ["mid", "small", "big"]
        assert [each.effect for each in columns] == pytest.approx([-3, 2, 1], rel=0.1)

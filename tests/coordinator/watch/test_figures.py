"""Every figure that the terminal, `status`, the page and the report show, for each kind of job,
against `result.json`, and that against scikit-learn on what `predict` writes."""

import contextlib
import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn import metrics

from fedmocha.cli.main import main
from fedmocha.cli.status_view import render
from fedmocha.coordinator.watch.saved import read_run
from fedmocha.coordinator.watch.views import Views
from fedmocha.methods.registry import METHODS
from support.processes import fedmocha

ROWS, DEVICES = 120, 4
FILLERS = "it was a very and quite so the thing day"
TESTED = ("--test-fraction=0.25", "--folds=2", "--scale=standard")
JOBS = {
    "two": ("two", "--folds=2"),
    "six": ("six", *TESTED),
    "quantity": ("quantity", *TESTED, "--compare"),
    "by rows": ("quantity", *TESTED, "--compare", "--weighting=row"),
    "hinge": ("two", *TESTED, "--loss=hinge", "--compare"),
    "trees": ("quantity", "--model=trees"),
    "auto": ("six", *TESTED, "--model=auto"),
    "short": ("two", "--model=trees", "--max-rounds=6"),
    "text": ("text", "--folds=2"),
    "private": ("two", "--epsilon=50"),
}
# What the report of each must say, and in which part.
SAYS = {
    "two": {"#quality": "rows of 'c1'", "#tuning": "Log loss, less is better"},
    "six": {"#classes": f"On {ROWS} of {ROWS} test rows."},
    "quantity": {"#quality": "blocks of time", "#about": "tuned on all rows"},
    "by rows": {"#benefit": "weighted by rows"},
    "hinge": {"#calibration": "gives no probabilities"},
    "trees": {"#about": "The forest has", "#validation": "Best with", "#columns": "splits"},
    "auto": {"#about": "by the log loss on held-out rows: linear"},
    "short": {"#progress": "cut tuning short"},
    "text": {"#columns": "note: wonderful"},
    "private": {"#quality": "always giving", "#privacy": "little is promised"},
}
PARTS = ("#quality", "#progress", "#benefit", "#figures", "#comparison", "#devices table")
FIGURE = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?%?(?![\w.]\w)")
# Times, traffic and the work of a device are the coordinator's own counts, and no statistics.
COUNTED = re.compile(r"[\d.,]+ (ms|s|min|[kMG]?B)\b")


def frame_of(kind):
    random, owner = np.random.default_rng(0), np.arange(DEVICES).repeat(ROWS)
    frame = pd.DataFrame(random.normal(size=(len(owner), 2)).round(3), columns=["a", "b"])
    score = frame.a + frame.b * (owner - 1) / 4 + random.normal(size=len(owner)) / 2
    frame["device"] = [f"d{each}" for each in owner]
    if kind == "quantity":
        frame["day"] = np.tile(pd.date_range("2024-01-01", periods=ROWS), DEVICES)
        return frame.assign(label=(10.0**owner * (20 + score)).round(3))
    if kind == "text":
        fillers = random.choice(FILLERS.split(), (len(owner), 5))
        verdicts = np.where(score > 0, "wonderful", "dreadful")
        frame = frame[["device"]].assign(note=list(map(" ".join, np.c_[fillers, verdicts])))
    edges = [-1.5, -0.7, 0, 0.7, 1.5] if kind == "six" else [0.6 * (kind == "two")]
    return frame.assign(label=[f"c{each}" for each in np.digitize(score, edges)])


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(map(str, words))) == 0
    return out.getvalue()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    found = {}
    for name, (kind, *options) in JOBS.items():
        folder, frame = tmp_path_factory.mktemp("figures"), frame_of(kind)
        frame.to_csv(data := folder / "rows.csv", index=False)
        if name == "private":
            declared = '["*"]\nrange = [-4, 4]\n[label]\nvalues = ["c0", "c1"]'
            (folder / "columns.toml").write_text(declared)
            options.append(f"--columns={folder / 'columns.toml'}")
        out = folder / "out"
        terminal = printed("simulate", data, "--device-column=device", f"--out={out}", *options)
        printed("report", out)
        result = json.loads((out / "result.json").read_text())
        url = (out / "report.html").as_uri()
        found[name] = SimpleNamespace(**locals())
    return found


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for each in value for number in numbers_in(each)]
    return [value] if type(value) in (int, float) else []


def recorded(result):
    """The figures of result.json, and the few that follow from them by a sum or a ratio."""
    devices, validation = result["devices"], result["validation"] or {}
    tests = [each["test"] for each in devices if each["test"]]
    known = [*numbers_in(result), len(devices), len(result["classes"])]
    known += map(float, re.findall(r"\d+", " ".join(result["notes"])))
    known += [len(result["tuning"]["trials"]), len(validation.get("blocks", ()))]
    known += [sum(each[name] for each in tests) for name in ("rows", "rare_rows", "rare_found")]
    if result["naive_error"]:
        known.append(
            1 - (result["test_error"] or result["validation_error"]) / result["naive_error"]
        )
    for match in (result["verdict"] or {}).get("matches", ()):
        known.append(1 - match["own"] / match["theirs"])
    if score := result.get("privacy", {}).get("score"):
        share, noise = (score[each] / score["rare_share"] for each in ("found_share", "margin"))
        known += np.clip([share - noise / 2**0.5, share + noise / 2**0.5], 0, 1).tolist()
    return np.array(known)


def unfounded(text, result):
    """The figures that are none of those, to the digits that are shown."""
    known, found = recorded(result), []
    for shown in FIGURE.findall(COUNTED.sub("", text)):
        digits, _, exponent = shown.replace(",", "").removesuffix("%").partition("e")
        unit = 10.0 ** int(exponent or 0) / (100 if shown.endswith("%") else 1)
        step = unit / 10 ** len(digits.partition(".")[2])
        if not np.any(abs(known - float(digits) * unit) <= 0.501 * step):
            found.append(shown)
    return found


def test_a_figure_that_the_result_lacks_is_caught(runs):
    result = runs["quantity"].result
    right, wrong = (f"{each * result['test_error']:.4g}" for each in (1, 1.01))

    assert unfounded(f"RMSE {right}, or {wrong}.", result) == [wrong]


@pytest.mark.parametrize("name", JOBS)
def test_the_terminal_and_status_show_the_results_figures(runs, name):
    run, console = runs[name], Console(width=200, file=io.StringIO())
    saved = read_run(METHODS, run.out)
    console.print(render(Views(lambda: saved).status(limit=DEVICES), 200))
    status = console.file.getvalue()

    assert unfounded(run.terminal, run.result) == unfounded(status, run.result) == []
    assert len(FIGURE.findall(run.terminal)) > 2 < len(FIGURE.findall(status))
    if quality := run.result["quality"]:
        assert run.terminal.startswith(quality["headline"])
        assert status.startswith("Model") and quality["headline"] in status
    assert quality or name == "short"


@pytest.mark.parametrize("name", [each for each in JOBS if each != "private"])
def test_the_results_figures_are_scikit_learns_on_the_predictions(runs, name):
    run = runs[name]
    lines = printed("predict", run.out, run.data, "--device-column=device")
    predicted, found = pd.read_csv(io.StringIO(lines)), []
    for _, rows in run.frame.groupby("device"):
        own = predicted.loc[rows.index]
        if not run.result["classes"]:
            found.append({"error": metrics.root_mean_squared_error(rows.label, own.prediction)})
            continue
        found.append(
            {
                "error": 1 - metrics.accuracy_score(rows.label, own.prediction),
                "balanced_error": 1 - metrics.balanced_accuracy_score(rows.label, own.prediction),
            }
        )
        if not (chances := own.filter(like="probability_")).empty:
            found[-1]["log_loss"] = metrics.log_loss(rows.label, chances)
        if "score" in own:
            found[-1]["auc"] = metrics.roc_auc_score(rows.label, own.score)

    for measure, wanted in pd.DataFrame(found).items():
        each = [device["train"][measure] for device in run.result["devices"]]
        assert each == pytest.approx(wanted.tolist(), rel=2e-3, abs=1e-4)
        assert run.result[f"train_{measure}"] == pytest.approx(np.mean(each))


def test_the_naive_error_of_test_rows_is_that_of_each_devices_earlier_mean(runs):
    run, errors = runs["quantity"], []
    for (_, rows), device in zip(run.frame.groupby("device"), run.result["devices"], strict=True):
        earlier, tested = np.split(rows.label.to_numpy(), [-device["test"]["rows"]])
        errors.append(np.sqrt(np.mean((tested - earlier.mean()) ** 2)))

    assert run.result["naive_error"] == pytest.approx(np.mean(errors), 1e-5)


def check_reports(runs, browser):
    """The live page is drawn by the same scripts, from the same views."""
    for name, run in runs.items():
        browser.goto(run.url)

        def text(part):
            return browser.evaluate(
                f"find('{part}').checkVisibility() ? find('{part}').innerText : ''"
            )

        for part in PARTS:
            assert unfounded(text(part), run.result) == [], (name, part)
        for part, words in SAYS[name].items():
            assert words in text(part), (name, part)
        if quality := run.result["quality"]:
            assert quality["headline"] in text(f"#quality.{quality['level']}")
            assert text("main").startswith("Is the model any good?")


def test_chromium_shows_the_results_figures(runs, page):
    check_reports(runs, page)


def test_firefox_shows_the_results_figures(runs, firefox):
    check_reports(runs, firefox)


def test_without_the_rows_a_word_is_a_hash_and_the_page_says_why(runs, tmp_path):
    run = runs["text"]
    saved = read_run(METHODS, run.out)

    insights = Views(lambda: replace(saved, words={})).insights()

    assert re.fullmatch(r"note#\d+", insights.columns[0].name)
    assert "stay on the devices" in insights.columns_note
    done = fedmocha("run", run.data, "--device-column=device", f"--out={tmp_path}", "--lam=0.001")
    assert done.returncode == 0, done.stderr
    assert "dreadful" in json.loads((tmp_path / "result.json").read_text())["words"].values()

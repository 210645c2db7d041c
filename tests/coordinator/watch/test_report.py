import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from fedmocha.cli.main import main
from fedmocha.coordinator.plan.plan import BASELINES
from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.synthetic import demo_fleet
from fedmocha.simulation.world import World
from fedmocha.storage.model_file import read_model
from support.processes import write_devices

HOSTILE = "</script><script>alert(1)</script><!--$head"


def write_run(folder, job, devices=6, drop=0.1):
    tables = demo_fleet(devices)
    tables[HOSTILE] = tables.pop("wrist-1")
    folder.mkdir(exist_ok=True)
    simulate(tables, job, World(drop=drop)).outputs().write(folder)
    return folder


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    job = Job(compare=True, test_fraction=0.3, scale="standard", folds=2)
    return write_run(tmp_path_factory.mktemp("compared"), job)


def open_report(page, folder):
    assert main(["report", str(folder)]) == 0
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("#timeline .chart image")


def test_the_report_shows_the_result_with_its_comparison_and_tuning(compared, page):
    result = json.loads((compared / "result.json").read_text())

    open_report(page, compared)

    assert f"Converged in {result['rounds']:,} rounds" in page.inner_text("#progress")
    shown = re.findall(r"([\d.]+)%", page.inner_text("#comparison table"))[::2]
    errors = [result["comparison"][name]["test_error"] for name in ("multi-task", *BASELINES)]
    assert [float(each) / 100 for each in shown] == pytest.approx(errors, abs=1e-4)
    assert (
        page.locator("#tuning .scatterlayer .point").count() == len(result["tuning"]["trials"]) + 1
    )
    assert page.locator("#errors .barlayer .point").count() == 6
    page.locator("#devices").get_by_role("button", name=HOSTILE).click()
    assert page.inner_text("#device-name") == HOSTILE
    assert "Nearest neighbours" in page.inner_text("#device")
    assert result["verdict"]["detail"] in page.inner_text("#benefit")
    assert "the delivered one is fitted on all rows" in page.inner_text("#about")


def test_a_forecasts_report_has_a_line_for_each_band_of_horizons(tmp_path, page):
    assert main(["simulate", "meters", "--forecast", "24h", "--out", str(tmp_path)]) == 0
    bands = json.loads((tmp_path / "result.json").read_text())["forecast"]["horizons"]

    open_report(page, tmp_path)

    lines = [row.split() for row in page.locator("#horizons tr").all_inner_texts()[1:]]
    errors = [each["error"] for each in bands]
    assert [float(each[-4]) for each in lines] == pytest.approx(errors, rel=1e-3)


def test_a_simulations_report_says_what_was_learned_and_why_it_is_wrong(tmp_path, page):
    generator = np.random.default_rng(0)
    lines = ["device,row,signal,noise,own,label"]
    for row in range(1200):
        signal, noise, own = generator.normal(size=3)
        name = f"d{row % 4}"
        hot = signal + 2 * own * (name == "d3") > 0
        label = "cold" if not hot else generator.choice(["warm", "hot"])
        lines.append(f"{name},{row},{1000 * signal:.2f},{noise:.4f},{own:.4f},{label}")
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    job = ["--lam", "0.001", "--regularizer", "mean", "--test-fraction", "0.3"]
    job += ["--device-column", "device"]
    assert main(["simulate", str(tmp_path / "rows.csv"), "--out", str(tmp_path / "out"), *job]) == 0

    open_report(page, tmp_path / "out")

    about = page.inner_text("#about")
    assert "3 classes apart: 'cold', 'hot', 'warm'" in about and "1,200 rows on 4 devices" in about
    assert "simulated" in about and re.search(r"'out' date from \d{4}-", about)
    assert "only counting: 'row'" in about and "--columns overrules" in about
    assert "Simulated time" in page.inner_text("#figures")
    assert "tied equally" in page.inner_text("#relationships")
    columns = page.locator("#columns td.text").all_inner_texts()
    assert [each.split()[0] for each in columns] == ["signal", "own", "noise"]
    confused = [row.split() for row in page.locator("#classes tr").all_inner_texts()[1:3]]
    assert {(row[0], row[3]) for row in confused} == {("hot", "warm"), ("warm", "hot")}
    assert page.locator("#calibration .point").count() > 2
    page.get_by_role("button", name="d3").last.click()
    assert page.inner_text("#device td.text").startswith("own")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"regularizer": "global"}, "None to show"),
        ({"method": "minibatch-sgd", "regularizer": "mean", "max_rounds": 5}, "No gap is proven"),
        ({"method": "cocoa", "regularizer": "mean", "max_rounds": 2}, "Stopped short after 2"),
    ],
)
def test_other_kinds_of_run_have_a_report(tmp_path, page, options, says):
    # A method that waits for every device would stop at the first lost result.
    open_report(page, write_run(tmp_path, Job(lam=0.1, **options), devices=3, drop=0))

    assert says in page.inner_text("main")
    assert page.locator("#tuning").is_hidden() and page.locator("#comparison").is_hidden()


def panels_of(page):
    return set(page.locator(".grid section:visible").evaluate_all("(all) => all.map((x) => x.id)"))


def test_a_forest_shows_its_trees_and_nothing_of_a_gap(tmp_path, page):
    folder = write_run(tmp_path, Job(model="trees"), drop=0)
    trees = json.loads((folder / "result.json").read_text())["trees"]
    model = read_model(folder / "model.npz")

    open_report(page, folder)

    assert panels_of(page) >= {"validation", "errors", "columns"}
    assert not panels_of(page) & {"gap", "relationships"} and "θ" not in page.inner_text("main")
    assert f"The forest has {len(model.roots):,} trees" in page.inner_text("#about")
    (none, guessing), *_ = trees["validation"]
    assert none == 0 and guessing == pytest.approx(np.log(2), abs=0.02)
    best, _ = min(trees["validation"], key=lambda point: point[1])
    assert f"Best with {best} trees" in page.inner_text("#validation")
    splits = model.leaves["column"][model.leaves["parent"] != 255].tolist()
    ((column, count),) = Counter(splits).most_common(1)
    name, share = page.locator("#columns tr").nth(1).inner_text().split()
    assert splits.count(model.bin_edges.columns.index(model.feature_names.index(name))) == count
    assert float(share.rstrip("%")) == pytest.approx(100 * splits.count(column) / len(splits), 0.05)


def test_a_forest_that_ran_out_of_rounds_is_not_called_converged(tmp_path, page):
    open_report(page, write_run(tmp_path, Job(model="trees", max_rounds=6), drop=0))

    assert "--max-rounds cut tuning short" in page.inner_text("#progress.warning")


def test_a_run_that_wrote_no_model_says_why_and_promises_none(tmp_path, page, capsys):
    job = ["demo", "--max-rounds", "1", "--drop", "0.999", "--out", str(tmp_path)]
    assert main(["simulate", *job]) == 3 and not (tmp_path / "model.npz").exists()

    open_report(page, tmp_path)

    reason = "the rounds that --max-rounds 1 allows: give it more. No model was written."
    assert reason in capsys.readouterr().out and reason in page.inner_text("#progress")
    assert panels_of(page) == {"timeline"}
    assert "gets a model" not in page.inner_text("main")


@pytest.mark.parametrize(
    ("epsilon", "level", "says"), [(0.5, "good", "at most 1.65 times"), (100, "warning", "little")]
)
def test_a_private_run_explains_its_budget_and_finds_nothing_in_noise(
    tmp_path, page, epsilon, level, says
):
    (tmp_path / "columns.toml").write_text('["*"]\nrange = [-4, 4]\n[label]\nvalues = [0, 1]')
    write_devices(tmp_path / "data", 3)
    job = [
        f"--epsilon={epsilon}",
        f"--columns={tmp_path / 'columns.toml'}",
        f"--out={tmp_path}/out",
    ]
    assert main(["simulate", str(tmp_path / "data"), *job]) == 0

    open_report(page, tmp_path / "out")

    assert says in page.inner_text(f"#privacy.{level}")
    assert "Finished" in page.inner_text("#progress.neutral")
    assert "always giving" in page.inner_text("#quality")
    assert panels_of(page) == {"timeline"} and "retrain" not in page.inner_text("main")


def test_tuning_names_its_measure_and_why_auto_chose(tmp_path, page):
    folder = write_run(tmp_path, Job(model="auto", folds=2), devices=3, drop=0)
    trials = json.loads((folder / "result.json").read_text())["tuning"]["trials"]

    open_report(page, folder)

    assert "Log loss, less is better" in page.inner_text("#tuning table")
    assert "by the log loss on held-out rows: linear" in page.inner_text("#about")
    is_beaten = not min(trials, key=lambda trial: trial["error"])["chosen"]
    assert ("Another scored lower" in page.inner_text("#tuning")) == is_beaten


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("result.json", None, "cannot read"),
        ("result.json", "{", "not JSON"),
        ("result.json", "[]", "damaged"),
        ("result.json", '{"version": 9}', "version 9"),
        ("history.json", '{"version": 1}', "damaged"),
        ("model.npz", "x", "damaged"),
    ],
)
def test_a_bad_folder_gets_one_line(compared, tmp_path, capsys, name, content, says):
    folder = shutil.copytree(compared, tmp_path / "run", ignore=shutil.ignore_patterns("*.html"))
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)

    assert main(["report", str(folder)]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and not (folder / "report.html").exists()


def test_the_report_cannot_replace_the_model(compared):
    before = (compared / "model.npz").read_bytes()

    assert main(["report", str(compared), "--out", str(compared / "model.npz")]) == 2

    assert (compared / "model.npz").read_bytes() == before

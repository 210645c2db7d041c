import json
import re
import shutil

import pytest

from fedmocha.cli.main import main
from fedmocha.coordinator.plan.plan import BASELINES
from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.synthetic import demo_fleet
from fedmocha.simulation.world import World

HOSTILE = "</script><script>alert(1)</script><!--$head"


def write_run(folder, job, devices=6):
    tables = demo_fleet(devices)
    tables[HOSTILE] = tables.pop("wrist-1")
    folder.mkdir(exist_ok=True)
    simulate(tables, job, World(drop=0.1)).outputs().write(folder)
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
    shown = re.findall(r"([\d.]+)%", page.inner_text("#comparison"))
    errors = [result["comparison"][name]["test_error"] for name in ("multi-task", *BASELINES)]
    assert [float(each) / 100 for each in shown] == pytest.approx(errors, abs=1e-4)
    assert (
        page.locator("#tuning .scatterlayer .point").count() == len(result["tuning"]["trials"]) + 1
    )
    assert page.locator("#errors .barlayer .point").count() == 6
    page.get_by_role("button", name=HOSTILE).click()
    assert page.inner_text("#device-name") == HOSTILE
    assert "Nearest neighbours" in page.inner_text("#device")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"regularizer": "global"}, "None to show"),
        ({"method": "minibatch-sgd", "regularizer": "mean", "max_rounds": 5}, "No gap is proven"),
        ({"method": "cocoa", "regularizer": "mean", "max_rounds": 2}, "Stopped short after 2"),
    ],
)
def test_other_kinds_of_run_have_a_report(tmp_path, page, options, says):
    open_report(page, write_run(tmp_path, Job(lam=0.1, **options), devices=3))

    assert says in page.inner_text("main")
    assert page.locator("#tuning").is_hidden() and page.locator("#comparison").is_hidden()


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

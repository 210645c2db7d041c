"""The README's commands run, and the manual keeps up with the product."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fedmocha.cli.main import COMMANDS
from fedmocha.core.job import OPTIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_way_from_files_to_predictions(tmp_path):
    section = (ROOT / "README.md").read_text().split("## Your own data")[1].split("\n## ")[0]
    printed = {}
    for line in re.findall(r"^fedmocha (.*)", section, re.MULTILINE):
        words = shlex.split(line, comments=True)
        command = [sys.executable, "-m", "fedmocha.cli", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed[words[0]] = done.stdout
    *rivals, ours = map(float, re.findall(r"([\d.]+)%", printed["run"].split("Mean")[1])[:4])
    assert ours < min(rivals)
    assert printed["predict"].startswith("prediction,") and "walking" in printed["predict"]
    assert list(tmp_path.rglob("*.html"))


def test_the_readmes_way_to_a_forecast(tmp_path):
    section = (ROOT / "README.md").read_text().split("## Forecasts")[1].split("\n## ")[0]
    for line in re.findall(r"^fedmocha (.*)", section, re.MULTILINE):
        command = [sys.executable, "-m", "fedmocha.cli", *shlex.split(line, comments=True)]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert printed[0] == "time,forecast,lower,upper" and len(printed) == 25


def test_every_job_option_and_command_is_in_the_manual():
    training = (ROOT / "docs/training.md").read_text()
    assert [name for name in OPTIONS if f"`--{name.replace('_', '-')}`" not in training] == []
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"fedmocha {name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_way_to_classify(tmp_path):
    page = (ROOT / "docs/classify.md").read_text()
    for line in re.findall(r"^fedmocha (.*)", page, re.MULTILINE):
        words = shlex.split(line.replace("--model auto --compare ", ""), comments=True)
        command = [sys.executable, "-m", "fedmocha.cli", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/report.html").exists()

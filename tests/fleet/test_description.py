"""What can be checked of a fleet with no engine."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from fedmocha.cli.main import main
from fedmocha.fleet import layout, plan
from fedmocha.fleet.profiles import BUILT_IN

ROOT = Path(__file__).parents[2]
COMMITTED = (ROOT / "docker-compose.yml").read_text()
SERVICES = yaml.safe_load(COMMITTED)["services"]
AGENTS = {name: each for name, each in SERVICES.items() if plan.DEVICE_LABEL in each["labels"]}


def test_the_committed_compose_file_is_what_the_code_writes(capsys):
    assert main(["fleet", "compose"]) == 0
    assert capsys.readouterr().out == COMMITTED, "run `fedmocha fleet compose > docker-compose.yml`"


def test_there_is_one_file_of_profiles():
    assert (ROOT / "deploy/profiles.toml").read_text() == BUILT_IN.read_text()


def test_the_dockerfile_agrees_with_the_code():
    dockerfile = (ROOT / plan.DOCKERFILE).read_text()
    assert f"ARG BASE={plan.BASE_IMAGE}\n" in dockerfile
    assert f"--uid {layout.USER} --gid {layout.USER} " in dockerfile
    assert f"-m 700 {layout.STATE} {layout.DEVICE}\n" in dockerfile


def test_an_agent_mounts_its_own_volume_alone_and_ports_stay_on_loopback():
    assert len(AGENTS) == 8
    for name, agent in AGENTS.items():
        assert agent["volumes"] == [f"{name}:{layout.DEVICE}"]
    ports = [port for each in SERVICES.values() for port in each.get("ports", [])]
    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("action", [["up", "demo"], ["ps"], ["down"], ["pause", "phone-1"]])
def test_without_an_engine_one_line_points_to_run(action, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    assert main(["fleet", *action]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "no Docker engine" in line
    assert "`fedmocha run`" in line


def test_a_fleets_name_cannot_widen_the_label_filter(capsys):
    assert main(["fleet", "down", "--name", ""]) == 2
    assert "a fleet's name" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("unit", sorted((ROOT / "deploy/systemd").iterdir()), ids=lambda x: x.name)
def test_systemd_has_no_complaint_about_a_unit(unit):
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stderr

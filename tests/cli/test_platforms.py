"""Other systems' pipes and limits, and other scripts' names."""

import json
import resource
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from fedmocha.cli.main import COMMANDS, main
from fedmocha.cli.text import printable
from fedmocha.core.errors import InputError
from fedmocha.core.limits import check_device_name
from fedmocha.storage.folder import new_secret
from support.processes import Fleet, fedmocha, write_devices
from support.streams import HandDevice

NAMES = [
    "\U0001f469\u200d\u2695\ufe0f",
    "می\u200cخواهم",
    "Apple\xa0Watch",
    "山田\u3000太郎",
    "\U0001fa77",
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
]
LIKE_MACOS = """
import resource
real, hard = resource.setrlimit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
real(resource.RLIMIT_NOFILE, (256, hard))

def setrlimit(which, limits):
    if not 0 <= limits[0] <= 1000:
        raise ValueError("current limit exceeds maximum limit")
    real(which, (limits[0], hard))

resource.setrlimit, resource.getrlimit = setrlimit, lambda _: (256, resource.RLIM_INFINITY)
"""


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = fedmocha("--version")
    assert (done.returncode, done.stdout) == (0, f"fedmocha {project['version']}\n")


def test_a_cp1252_pipe_takes_every_help_and_any_name(tmp_path, monkeypatch):
    write_devices(tmp_path / "data", 2)[0].rename(tmp_path / "data" / "東京.csv")
    words = ["simulate", "data", "--out", "結果", "--lam", "0.1", "--compare"]
    script = (
        "from contextlib import suppress\nfrom fedmocha.cli.main import COMMANDS, main\n"
        "for command in COMMANDS:\n    with suppress(SystemExit): main([command, '--help'])\n"
        f"raise SystemExit(main({words!a}) or main(['report', {words[3]!a}]))"
    )
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, encoding="cp1252"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: fedmocha") == len(COMMANDS) and r"\u6771\u4eac" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_the_open_file_limit_is_raised_as_far_as_it_goes(tmp_path):
    launcher = f"{LIKE_MACOS}\nimport sys\nfrom fedmocha.cli.main import main\nmain(sys.argv[4:])"
    with Fleet(tmp_path) as fleet:
        process = fleet.coordinator("--devices", 5000, prefix=(sys.executable, "-c", launcher))
        assert 950 < psutil.Process(process.pid).rlimit(resource.RLIMIT_NOFILE)[0] <= 1000
        assert "ulimit -n" in process.log


def test_names_of_any_script_join_and_are_shown(tmp_path, capsys):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 100)
        for name in NAMES:
            with HandDevice(fleet.invite(name=name), name, new_secret()) as device:
                device.greet()
        assert main(["status", "--state", str(fleet.state)]) == 0
        shown = capsys.readouterr().out
        assert all(name in shown and name in coordinator.log for name in NAMES)
        assert main(["leave-out", NAMES[1], "--state", str(fleet.state)]) == 0
    devices = json.loads((fleet.state / "result.json").read_text())["devices"]
    assert [each["name"] for each in devices if each["standing"] == "left-out"] == NAMES[1:2]


@pytest.mark.parametrize(
    "character",
    "\x1b\n\r\x7f\x85\x9b\u061c\u200e\u200f\u2028\u202e\u2066\ud800\U000e0041",
    ids=ascii,
)
def test_what_drives_a_terminal_or_reorders_text_is_refused_and_blanked(character):
    with pytest.raises(InputError, match="cannot be printed"):
        check_device_name(NAMES[0] + character)
    assert printable(NAMES[0] + character) == NAMES[0] + " "

"""Real agents, with the real logrotate and a real cap on their memory."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedmocha.api import load_model
from support.loggers import HEADER, append, cells, lines
from support.processes import Fleet, fedmocha, wait_until, write_devices

LOGROTATE = shutil.which("logrotate") or shutil.which("logrotate", path="/usr/sbin")
MODES = {"created": "create\ndelaycompress", "truncated": "copytruncate"}


def have(fleet, rows):
    def met(status):
        devices = status["devices"].values()
        return status["phase"] == "finished" and {each["rows"] for each in devices} == {rows}

    return fleet.wait_for(met)


@pytest.mark.slow
@pytest.mark.skipif(LOGROTATE is None, reason="logrotate is not installed")
def test_ten_rotations_in_both_modes(tmp_path):
    fresh = [cells(i) for i in range(-4000, 0)]
    truth = np.array([row.pop("label") for row in fresh])
    logs = {name: tmp_path / f"{name}.csv" for name in MODES}
    rules = (f"{logs[name]} {{\nrotate 3\ncompress\n{mode}\n}}\n" for name, mode in MODES.items())
    (config := tmp_path / "logrotate.conf").write_text("".join(rules))
    config.chmod(0o600)

    def write(start, end):
        for log, offset in zip(logs.values(), (0, 10_000), strict=True):
            append(log, lines(start + offset, end + offset))

    def errors():
        paths = [tmp_path / name / "model.npz" for name in MODES]
        wait_until(lambda: all(each.exists() for each in paths))
        return np.array([np.mean(load_model(each).predict(fresh) != truth) for each in paths])

    for log in logs.values():
        append(log, HEADER)
    write(0, 300)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2)
        agents = [fleet.agent(log, "--ignore", "id") for log in logs.values()]
        have(fleet, 300)
        first = errors()
        for turn, start in enumerate(range(300, 900, 60)):
            for agent in agents if turn == 4 else ():
                agent.signal(signal.SIGTERM)
                assert agent.wait() == 0
            write(start, start + 30)  # These are most often rotated away before they are seen.
            subprocess.run([LOGROTATE, "-f", "-s", tmp_path / "status", config], check=True)
            append(logs["created"], HEADER)
            write(start + 30, start + 60)
            for agent in agents if turn == 4 else ():
                agent.start()
            status = have(fleet, start + 60)
            assert (errors() <= first + 0.01).all() and first.max() < 0.04
        assert {each["state"] for each in status["devices"].values()} == {"ok"}
        for agent in agents:
            assert agent.log.count("was rotated") == 10 and "WARNING" not in agent.log


@pytest.mark.slow
def test_an_agent_waits_for_its_file_and_a_bad_line_clears(tmp_path):
    def reason():
        return fleet.status()["devices"]["rows"].get("last_error") or ""

    append(log := tmp_path / "rows.csv", text := HEADER + lines(0, 100))
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, "--lam", 0.01)
        agent = fleet.agent(log, "--ignore", "id")
        agent.says("wrote")
        append(log, "100,1..5,2,sit\n")
        wait_until(lambda: "row 102" in reason())
        log.write_text(text)
        wait_until(lambda: not reason())
        for forgets in (False, True):
            agent.signal(signal.SIGTERM)
            assert agent.wait() == 0
            log.unlink()
            assert not forgets or fedmocha("forget", "--state", tmp_path / "rows").returncode == 0
            agent.start()
            agent.says("No such file", 1 + forgets)
            wait_until(lambda: "cannot be read" in reason())
            log.write_text(HEADER + lines(100 + 50 * forgets, 150 + 50 * forgets))
            have(fleet, 50 if forgets else 150)
            assert not reason()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("rows", "features"), [(400_000, 4), (15_000, 200)])
def test_the_cap_on_memory_holds(tmp_path, rows, features):
    (file,) = write_devices(tmp_path / "data", 1, rows, features)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1)
        agent = fleet.agent(file, "--max-memory", 256)
        for seed in range(1, 4):
            agent.says("wrote", seed)
            (more,) = write_devices(tmp_path / "more", 1, rows // 8, features, seed)
            more.replace(file)
            agent.says("was rotated", seed)
        agent.says("wrote", 4)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent.pid}/status").read_text())
        assert int(peak[1]) < 256 * 1024 and "dropping the oldest rows" in agent.log

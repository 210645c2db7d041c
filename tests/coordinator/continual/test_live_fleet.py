"""Real processes whose files grow, break and change."""

import time

import numpy as np
import psutil
import pytest

from fedmocha.api import load_model
from support.processes import Fleet, fedmocha, wait_until

CENTRES = {"sit": [2, 0], "walk": [-2, 0], "cycle": [0, 4]}
RANDOM = np.random.default_rng(0)


def log(path, labels):
    header = "" if path.exists() else "x,y,label\n"
    rows = ("{:.4f},{:.4f},{}\n".format(*RANDOM.normal(CENTRES[c], 0.7), c) for c in labels)
    with path.open("a") as file:
        file.write(header + "".join(rows))


def start(fleet, *words):
    files = [fleet.folder / f"d{t}.csv" for t in range(3)]
    for file in files:
        log(file, ["sit", "walk"] * 20)
    coordinator = fleet.coordinator("--devices", 3)
    agents = [fleet.agent(file, *words) for file in files]
    fleet.wait_for(lambda status: status["converged"])
    return coordinator, agents, files


def test_nothing_in_a_file_ends_an_agent_and_a_change_survives_kills(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator, agents, files = start(fleet)

        def trouble():
            return fleet.status()["devices"]["d0"]["last_error"] or ""

        good = files[0].read_text()
        files[0].write_text(good + "secret7,1,sit\n")
        wait_until(lambda: "row 42" in trouble())
        assert "secret7" not in coordinator.log and "secret7" in agents[0].log
        agents[0].kill()
        agents[0].start()
        agents[0].says("connected to", times=2)
        wait_until(lambda: "row 42" in trouble())
        files[0].write_text(good.replace("x,y", "p,q"))
        wait_until(lambda: "lacks 'x', 'y'" in trouble())
        assert "d0" in load_model(fleet.state).devices
        files[0].write_text(good)
        wait_until(lambda: not trouble())

        for file in files[:2]:
            log(file, ["cycle"] * 40)
        coordinator.says("agreeing and tuning anew")
        for process in (coordinator, agents[1]):
            process.kill()
            process.start()
        assert len(load_model(fleet.state).devices) == 3
        wait_until(lambda: load_model(tmp_path / "d2").predict([CENTRES["cycle"]]) == ["cycle"])
        status = fleet.wait_for(lambda s: s["converged"] and s["devices"]["d1"]["rows"] == 80)

        assert fedmocha("retrain", "--state", fleet.state).returncode == 0
        fleet.wait_for(lambda s: s["converged"] and s["agreements"] > status["agreements"])
        assert all(agent.running for agent in agents)
        coordinator.kill()
        fleet.coordinator("--devices", 3, "--retrain").says("`fedmocha retrain --state")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_minutes_of_two_rows_a_second(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator, agents, files = start(fleet, "--max-rows", 300)
        written, lags, memory = [], [], []
        began, trained = time.monotonic(), 0
        while (now := time.monotonic()) < began + 600:
            for file in files:
                log(file, [RANDOM.choice(["sit", "walk"])])
            written.append(now)
            status = fleet.status()
            if status["converged"]:
                # Rows that were written a poll ago may not be counted as waiting yet.
                waiting = max(each["waiting_rows"] for each in status["devices"].values())
                trained = max(trained, len(written) - waiting - 2)
            lags.append(now - written[trained])
            memory.append(
                [psutil.Process(p.pid).memory_info().rss for p in (coordinator, agents[0])]
            )
            time.sleep(max(began + len(written) / 2 - time.monotonic(), 0))
        fifths = np.array([np.median(each, axis=0) for each in np.array_split(memory, 5)]) / 2**20
        print(
            f"lag: median {np.median(lags):.1f} s, most {max(lags):.1f} s; MiB: {fifths.round(1)}"
        )
        print(f"{status['round']} rounds, {status['agreements']} new agreements")
        # A row that is dropped takes a few others out with it for a while.
        assert 290 <= status["devices"]["d0"]["rows"] <= 300 and status["live_error"] < 0.05
        assert max(lags) <= 10 and (fifths[-1] < 1.02 * fifths[2]).all()

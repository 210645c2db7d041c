"""Minutes of abuse. Each test prints its figures, which `pytest -s` shows."""

import random
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from support.namespaces import two_hosts
from support.outcomes import (
    ENDLESS,
    JOB,
    LONG_JOB,
    assert_optimal,
    result_in,
    settle,
    wait_for_own_model,
)
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.wires import Forwarder, bad_cable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def catch_writing(folder, seconds):
    """Returns as soon as a file in the folder is half written, or else once the time is up."""
    old, give_up_at = set(folder.glob(".*.draft")), time.monotonic() + seconds
    while time.monotonic() < give_up_at and not set(folder.glob(".*.draft")) - old:
        time.sleep(0.0005)


def test_fifty_kills_end_at_the_optimum_of_an_undisturbed_run(tmp_path):
    files, chance = write_devices(tmp_path / "data", 3, rows=400), random.Random(0)
    calm = fedmocha("run", tmp_path / "data", "--out", tmp_path / "calm", "--processes", 1, *JOB)
    assert calm.returncode == 0
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 3, *JOB, "--max-passes", 0.02)
        # The delay makes training outlast the kills.
        with Forwarder(fleet, delay=0.4) as link:
            agents = {tmp_path / file.stem: fleet.agent(file, *link.words) for file in files}
            victims, tally = {fleet.state: coordinator, **agents}, Counter()
            for number in range(50):
                folder = fleet.state if chance.random() < 0.5 else chance.choice(list(agents))
                if number % 3 == 2:
                    seen = fleet.wait_for(lambda status: status["connected_devices"] == 3)["round"]
                    fleet.wait_for(lambda status, seen=seen: status["round"] > seen)
                    catch_writing(folder, 2.5)
                else:
                    time.sleep(chance.uniform(0, 2.5))
                assert all(process.running for process in victims.values())
                victims[folder].kill()
                tally["coordinator" if folder == fleet.state else "agents"] += 1
                tally["before convergence"] += not result_in(fleet.state).get("converged")
                tally["leaving a draft in the folder"] += any(folder.glob(".*.draft"))
                victims[folder].start()
            struck = result_in(fleet.state)
            assert struck["rounds"] > 10 and tally["before convergence"] >= 25
            link.delay = 0
            result = settle(fleet, files)
            for file in files:
                wait_for_own_model(fleet, file.stem)
    assert result["primal"] == pytest.approx(result_in(tmp_path / "calm")["primal"], rel=1e-4)
    excess = assert_optimal(fleet.state, files)
    print(f"\n{dict(tally)} in {struck['rounds']} of {result['rounds']} rounds; {excess=:.1e}")


def test_training_converges_through_loss_delay_and_a_partition(tmp_path):
    files = write_devices(tmp_path / "data", 3)
    with two_hosts() as hosts, bad_cable(hosts) as cable, Fleet(tmp_path) as fleet:
        server, devices = hosts
        cable.set(delay=0.3, loss=0.2)
        listen = ("--listen", f"{server.ip}:7447")
        coordinator = fleet.coordinator("--devices", 3, *LONG_JOB, *listen, prefix=server.prefix)
        began = time.monotonic()
        for file in files:
            fleet.agent(file, prefix=devices.prefix)
        wait_until(lambda: result_in(fleet.state).get("rounds", 0) >= 3, "three rounds", 600)

        cable.set(delay=0.3, loss=1)
        time.sleep(60)
        assert not result_in(fleet.state)["converged"]
        connections, healed = coordinator.log.count("connected from"), time.monotonic()
        cable.set(delay=0.3, loss=0.2)
        coordinator.says("connected from", connections + 1)
        back = time.monotonic() - healed

        wait_until(lambda: result_in(fleet.state)["phase"] == "finished", "the end", 1000)
        result, seconds = settle(fleet, files), time.monotonic() - began
        for file in files:
            wait_for_own_model(fleet, file.stem)
    streams = coordinator.log.count("connected from")
    print(f"\n{result['rounds']} rounds in {seconds:.0f} s, {streams=}, first back in {back:.0f} s")


def use_of(process):
    process = psutil.Process(process.pid)
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def test_ten_minutes_of_reconnects_leave_memory_threads_and_descriptors_flat(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 3, *ENDLESS, "--loss", "logistic")
        with Forwarder(fleet, delay=0.01) as steady, Forwarder(fleet, delay=0.005) as shaky:
            files = write_devices(tmp_path / "data", 3, rows=400)
            links = (steady, shaky, shaky)
            agents = [fleet.agent(f, *link.words) for f, link in zip(files, links, strict=True)]
            fleet.wait_for(lambda status: status["round"] > 10)
            watched = {"coordinator": coordinator, "steady": agents[0], "shaky": agents[1]}
            samples, began, cuts = [], time.monotonic(), 0
            while time.monotonic() - began < 600 or cuts < 1000 or fleet.status()["round"] < 10**4:
                shaky.cut()
                cuts += 1
                agents[1].says("connected to", cuts + 1)
                time.sleep(0.25)
                samples.append([use_of(process) for process in watched.values()])
            status, seconds = fleet.status(), time.monotonic() - began
            undisturbed = "lost" not in agents[0].log
    print(f"\n{cuts} reconnects of two devices, {status['round']} rounds, {seconds:.0f} s")
    # The first fifth is left for caches and pools to fill.
    fifths = np.array([np.median(part, axis=0) for part in np.array_split(samples, 5)])
    for name, (memory, threads, descriptors) in zip(
        watched, fifths.transpose(1, 2, 0), strict=True
    ):
        print(f"{name}: MiB {memory.round(1)}, threads {threads}, descriptors {descriptors}")
    assert status["phase"] == "training" and undisturbed
    assert (fifths[-1] - fifths[1] <= [3, 2, 2]).all()

"""A program with a live `Device` forks."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from fedmocha.api import Device
from fedmocha.core import forks as forking
from fedmocha.storage.journal import Journal
from support.processes import Fleet

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.parametrize(
    "forks", [3, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
def test_children_predict_and_train_and_leave_the_parents_device_alone(tmp_path, forks):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 1, "--lam", 0.01)
        words = [tmp_path, fleet.invite(uses=9).format(), str(forks)]
        program = [sys.executable, Path(__file__).with_name("forking.py"), *words]
        done = subprocess.run(program, capture_output=True, text=True, timeout=100 + forks)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        added, last = done.stdout.splitlines()
        # One stream was the parent's from first to last, and the other its heir's.
        assert last == "taken over" and coordinator.log.count("parent connected") == 2
    with closing(Journal(tmp_path / "parent")) as journal:
        assert sum(map(len, journal.batches())) == int(added) + 60


def test_a_fork_waits_for_work_that_holds_a_lock():
    lock, begun = threading.Lock(), threading.Event()

    def work():
        with lock:
            begun.set()
            time.sleep(0.2)

    with forking.Workers(1) as workers:
        workers.submit(work)
        begun.wait()
        # Any `preexec_fn` makes this a true fork, with Python's hooks.
        done = subprocess.run(["true"], preexec_fn=lambda: os._exit(lock.locked()))
    assert done.returncode == 0


def test_any_thread_can_release_the_folder(tmp_path):
    options = {"name": "d", "insecure": True, "coordinator": "127.0.0.1:1"}
    device = Device(tmp_path, **options)
    closer = threading.Thread(target=device.close)
    closer.start()
    closer.join()
    Device(tmp_path, **options).close()

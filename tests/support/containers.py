"""Driving `fedmocha fleet` and `docker compose` against a real engine."""

import json
import os
import secrets
import subprocess
import time
from contextlib import contextmanager

from support.processes import COMMAND

PATIENCE = 900


def run(*words, check=True, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def eventually(condition, what, seconds=PATIENCE):
    """Polls slowly, since each look starts a process in a container."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited {seconds} s for {what}"
        time.sleep(1)
    return value


def unusual_port():
    """For a page. The engine's host may be another than ours, so none can be tried beforehand."""
    return 20_000 + secrets.randbelow(10_000)


def by_name(status):
    return {device["name"]: device for device in status["devices"]}


class FleetCommand:
    """`fedmocha fleet ACTION --name NAME ...`, for a fleet of the tests' own."""

    def __init__(self):
        self.name = f"test-{secrets.token_hex(4)}"

    def __call__(self, action, *words, check=True, env=None):
        command = (*COMMAND, "fleet", action, "--name", self.name, *words)
        return run(*command, check=check, env=os.environ | (env or {}))

    def up(self, image, *words, **options):
        return self("up", *words, "--image", image, "--page-port", unusual_port(), **options)

    def members(self):
        return {each["service"]: each for each in json.loads(self("ps", "--json").stdout)}

    def status(self):
        return json.loads(self("status", "--json").stdout)

    def result(self, folder, *words):
        self("wait", "--out", folder, *words)
        return json.loads((folder / "result.json").read_text())


@contextmanager
def own_fleet():
    fleet = FleetCommand()
    try:
        yield fleet
    finally:
        fleet("down")

"""What watching a large fleet costs: how soon each view answers, and the coordinator's time.

A simulated fleet trains for some rounds and is then served by the real status service and page,
without TLS. The coordinator trains on one event loop, so the share of a core that it spends on
its watchers bounds how much they can slow training. Views expire by age, and so cost the same
whether or not rounds are closing.
"""

import asyncio
import sys
import time
from dataclasses import replace
from subprocess import DEVNULL

import grpc

from benchmarks.table import header, row
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.training import Phase
from fedmocha.coordinator.watch.page import serve_page
from fedmocha.coordinator.watch.service import add_status_service
from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.synthetic import demo_fleet
from fedmocha.simulation.world import World

_HISTORY_ROUNDS = 1_000
# Asks for what an open page does, as often, and prints the seconds that each refresh took.
_PAGE = """
import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while True:
    started = time.perf_counter()
    for path in ("status?limit=12", "history", "errors", "relationships"):
        opener.open(f"{sys.argv[1]}api/{path}").read()
    print(time.perf_counter() - started, flush=True)
    time.sleep(1)
"""


def train(devices: int) -> Coordinator:
    """A coordinator in mid-training, its history filled up with copies of its last round."""
    job = Job(lam=0.01, test_fraction=0.25, max_rounds=5)
    coordinator = simulate(demo_fleet(devices), job, World(drop=0.1))
    coordinator.training.phase = Phase.ROUNDS  # It had to finish for the devices to send scores.
    last = coordinator.history.recent[-1]
    for later in range(1, _HISTORY_ROUNDS):
        coordinator.history.add(replace(last, round=last.round + later))
    return coordinator


async def _seconds(*command: str) -> float:
    started = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*command, stdout=DEVNULL)
    if await process.wait():
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started


async def _watch(coordinator: Coordinator, seconds: float) -> dict[str, float]:
    server = grpc.aio.server()
    add_status_service(server, coordinator)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    status = (
        sys.executable,
        "-m",
        "fedmocha.cli",
        "status",
        "--insecure",
        "--coordinator",
        address,
    )
    figures = {
        "status_seconds": await _seconds(*status),
        "status_json_seconds": await _seconds(*status, "--json"),
    }
    async with serve_page(coordinator, "127.0.0.1", 0, lambda token: True) as link:
        start = asyncio.create_subprocess_exec
        page = await start(sys.executable, "-c", _PAGE, link(""), stdout=asyncio.subprocess.PIPE)
        terminal = await start(*status, "--watch", stdout=DEVNULL)
        try:
            figures["page_first_seconds"] = float(await page.stdout.readline())
            before = time.process_time()
            await asyncio.sleep(seconds)
            figures["share_of_coordinator"] = (time.process_time() - before) / seconds
        finally:
            page.kill()
            terminal.kill()
        figures["page_slowest_refresh_seconds"] = max(
            map(float, (await page.stdout.read()).split())
        )
        await asyncio.gather(page.wait(), terminal.wait())
    await server.stop(None)
    return figures


def measure(devices: int = 10_000, seconds: float = 60.0) -> dict[str, float]:
    """With one page open and one `status --watch` running. Commands are timed from their start."""
    return {"devices": devices} | asyncio.run(_watch(train(devices), seconds))


def report() -> None:
    header("Figure", "Value")
    for name, value in measure(seconds=30.0).items():
        row(name.replace("_", " "), value)

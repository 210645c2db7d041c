"""The coordinator of a local fleet. Its authority and credentials last as long as the run."""

import asyncio
import logging
import math
import secrets
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedmocha.cli.local.shares import Assignment, Share
from fedmocha.cli.local.workers import Worker
from fedmocha.coordinator.access.authority import OwnAuthority, new_authority
from fedmocha.coordinator.access.gate import Gate
from fedmocha.coordinator.access.registry import Registry
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.results.folder import ResultFolder
from fedmocha.coordinator.serve.addresses import from_this_machine
from fedmocha.coordinator.serve.server import Server
from fedmocha.coordinator.serve.session import Display, Session
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import FedmochaError
from fedmocha.core.figures import count
from fedmocha.core.job import Job
from fedmocha.core.memory import PERHAPS_MEMORY
from fedmocha.methods.registry import METHODS
from fedmocha.protos.address import Address
from fedmocha.protos.invite import OPERATOR_FILE, Invite
from fedmocha.storage.autosave import Write
from fedmocha.storage.folder import new_secret, write_text

_log = logging.getLogger(__name__)


async def host(
    shares: dict[Worker, Share],
    threads: Executor,
    job: Job,
    timing: Timing,
    listen: Address,
    out: Path | None,
    display: Display,
) -> Coordinator:
    devices = sum(map(len, shares.values()))
    machine = Coordinator(METHODS, job, devices, timing, secrets.randbits(31))
    authority, gate = OwnAuthority(new_authority()), Gate(Registry(None), new_secret(), None)
    server = Server(listen, authority, gate)
    address = from_this_machine(listen._replace(port=server.port))
    blank = Invite((address,), authority.authorities, authority.server_name)
    gate.registry.publish(blank)
    invite = gate.registry.invite(math.inf, uses=devices)
    alive = set(shares)
    # A device that only waits for its turn must not be forgotten.
    patient = METHODS[job.method].waits_for_all(job)
    longest_pass = math.inf if patient or not timing.forget_after else timing.forget_after / 2
    results = None if out is None else ResultFolder(out)

    def prepare() -> Write:
        return (lambda: None) if results is None else partial(results.update, machine.outputs())

    async def employ(worker: Worker, share: Share) -> None:
        assignment = Assignment(invite, share, job, longest_pass)
        try:
            loop = asyncio.get_running_loop()
            if error := await loop.run_in_executor(threads, worker.carry, assignment):
                raise error
        except ChildProcessError:
            alive.discard(worker)
            trouble = f"a worker has died with {count(len(share), 'device')}, {PERHAPS_MEMORY}"
            if machine.phase == "waiting" or not alive:
                raise FedmochaError(trouble) from None
            _log.warning("%s", trouble)

    session = Session(machine, server, prepare, display)
    try:
        if out is not None:
            # So that `status --state` and `stop --state` work on the output folder.
            own = replace(blank, secret=gate.owner_secret, operator=True)
            write_text(out / OPERATOR_FILE, own.format(), private=True)
        async with session.running():
            session.start(session.end_when_done())
            for worker, share in shares.items():
                session.start(employ(worker, share))
    finally:
        if out is not None:
            (out / OPERATOR_FILE).unlink(missing_ok=True)
    return machine

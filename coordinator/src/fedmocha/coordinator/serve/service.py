"""The coordinator as a long-lived service on its state folder."""

import asyncio
import logging
import secrets
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedmocha.coordinator.access.authority import OwnAuthority
from fedmocha.coordinator.access.gate import Gate
from fedmocha.coordinator.access.own_certificate import OwnCertificate
from fedmocha.coordinator.access.registry import Registry
from fedmocha.coordinator.checkpoint import job_changes
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.member import MemberStatus
from fedmocha.coordinator.method import Methods
from fedmocha.coordinator.results.erasure import erase
from fedmocha.coordinator.results.folder import EARLIER_RUN, ResultFolder
from fedmocha.coordinator.serve.addresses import from_elsewhere, from_this_machine
from fedmocha.coordinator.serve.control import cut_off, takes_part
from fedmocha.coordinator.serve.server import Identity, Server
from fedmocha.coordinator.serve.session import Display, Session
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.job import Job
from fedmocha.core.limits import MAX_DEVICES
from fedmocha.core.snapshot import Snapshot
from fedmocha.protos.address import Address
from fedmocha.protos.invite import OPERATOR_FILE, Invite
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.autosave import Write
from fedmocha.storage.folder import holding, kept_secret, write_text

STATE_FILE = "state.npz"
TOKEN_FILE = "operator.token"
_FORMAT = ("coordinator state", 3)
_RETURN_SECONDS = 10.0
_SPARE_FILES = 100
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    state: Path
    listen: Address
    devices: int
    advertise: Address | None = None
    insecure: bool = False
    certificate: OwnCertificate | None = None
    retrain: bool = False
    exit_when_done: bool = False


async def serve(
    methods: Methods, settings: Settings, job: Job, timing: Timing, display: Display
) -> Coordinator:
    state = settings.state
    _allow_many_sockets(settings.devices)
    with holding(state), closing(Registry(state)) as registry:
        saved = _saved(settings, job)
        timing = replace(timing, calendar=time.time() - asyncio.get_running_loop().time())
        nonce = secrets.randbits(31)
        continual = not settings.exit_when_done
        machine = Coordinator(
            methods, job, settings.devices, timing, nonce, saved, continual=continual
        )
        server = _listen(settings, Gate(registry, kept_secret(state / TOKEN_FILE), state))
        results = ResultFolder(state, machine.run())
        session = Session(machine, server, lambda: _prepare(machine, state, results), display)
        async with session.running():
            if not settings.insecure:
                # Some may have been revoked since the last checkpoint.
                for name in registry.revoked():
                    cut_off(session.hub, name)
            if settings.exit_when_done:
                session.start(_end_when_done(session))
    return machine


def erase_while_stopped(methods: Methods, state: Path, names: set[str]) -> None:
    """Leave devices out as a running coordinator would. The caller holds the folder."""
    if (state / STATE_FILE).exists():
        saved = read_archive(state / STATE_FILE, *_FORMAT)
        machine = Coordinator(methods, Job.from_json(saved.values["job"]), 1, Timing(), 1, saved)
        results = ResultFolder(state, machine.run())
        if leaving := [name for name in names if takes_part(machine, name)]:
            for name in leaving:
                machine.leave_out(name, 0.0)
            _prepare(machine, state, results)()
    # The results may know devices that the checkpoint does not.
    erase(state, names)
    erase(state / EARLIER_RUN, names)


def _allow_many_sockets(devices: int) -> None:
    """Each device takes one, and shells commonly start at 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return
        wanted = MAX_DEVICES + _SPARE_FILES if hard == resource.RLIM_INFINITY else hard
        # macOS calls the hard limit infinite, and refuses whatever is above its real one.
        while wanted > soft:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
            except (OSError, ValueError):
                wanted = wanted * 63 // 64
        if soft < devices + _SPARE_FILES:
            _log.warning(
                "the system allows %d open files, and each device takes one: raise that limit "
                "(`ulimit -n`, or LimitNOFILE in systemd) to %d",
                soft,
                devices + _SPARE_FILES,
            )


def stored_options(state: Path) -> dict[str, Any]:
    """The options of the job that the folder holds, if it has one."""
    path = state / STATE_FILE
    return vars(Job.from_json(read_archive(path, *_FORMAT).values["job"])) if path.exists() else {}


def _saved(settings: Settings, job: Job) -> Snapshot | None:
    path = settings.state / STATE_FILE
    if not path.exists():
        return None
    saved = read_archive(path, *_FORMAT)
    if changes := "; ".join(job_changes(saved, job)):
        if not settings.retrain:
            raise InputError(
                f"{settings.state} holds another job ({changes}): give the options as they were, "
                "or add --retrain to keep the devices and train from the start"
            )
        _log.info("training from the start (%s)", changes)
    else:
        _log.info("resuming from %s", path)
        if settings.retrain:
            _log.warning(
                "--retrain has nothing to do, since the options are as they were: to tune again on "
                "the rows as they are now, run `fedmocha retrain --state %s`",
                settings.state,
            )
    return saved


def _prepare(machine: Coordinator, state: Path, results: ResultFolder) -> Write:
    snapshot, outputs = machine.snapshot(), machine.outputs()

    def write() -> None:
        write_archive(state / STATE_FILE, *_FORMAT, snapshot, private=True)
        results.update(outputs)

    return write


def _listen(settings: Settings, gate: Gate) -> Server:
    """Take the port, and record it for invites and for the operator's commands."""
    state, advertised = settings.state, settings.advertise
    identity: Identity | None = settings.certificate
    if identity is None and not settings.insecure:
        named = (*from_elsewhere(settings.listen), *([advertised] if advertised else []))
        identity = OwnAuthority.kept_in(state, named)
    server = _bind(settings, identity, gate)
    listen = settings.listen._replace(port=server.port)
    blank = Invite((advertised,) if advertised else from_elsewhere(listen))
    if identity is not None:
        blank = replace(blank, authorities=identity.authorities, server_name=identity.server_name)
    gate.registry.publish(blank)
    own = replace(blank, addresses=(from_this_machine(listen),), secret=gate.owner_secret)
    write_text(state / OPERATOR_FILE, replace(own, operator=True).format() + "\n", private=True)
    if identity is None:
        _log.warning("listening on %s with no TLS: whoever reaches it is an operator", listen)
    else:
        _log.info("listening on %s; invites send devices to %s", listen, blank.place)
        _log.info("let devices in with `fedmocha invite --state %s`", state)
    return server


def _bind(settings: Settings, identity: Identity | None, gate: Gate) -> Server:
    listen = settings.listen
    if listen.port == 0:
        # Devices know the port that was chosen last time.
        with suppress(FedmochaError):
            port = Invite.of_operator(settings.state).addresses[0].port
            return Server(listen._replace(port=port), identity, gate)
    return Server(listen, identity, gate)


async def _end_when_done(session: Session) -> None:
    """After a restart, agents may still be waiting for their model, and to be told to end."""
    expected = (MemberStatus.ENROLLED, MemberStatus.HELD_BACK)
    away = [each for each in session.hub.machine.devices.values() if each.status in expected]
    with suppress(TimeoutError):
        async with asyncio.timeout(_RETURN_SECONDS):
            while away:
                away = [device for device in away if not device.connected]
                await asyncio.sleep(0.5)
    await session.end_when_done()

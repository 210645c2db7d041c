"""One device of a fleet, on threads beside the program that it serves."""

import asyncio
import math
import os
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

from numpy.typing import NDArray

from fedmocha.api.added import AddedRows
from fedmocha.api.bounded import BoundedRows
from fedmocha.api.forgetting import Forgetful, finish_forgetting, forget
from fedmocha.api.predictor import Predictor, Rows
from fedmocha.api.room import room_for_rows
from fedmocha.core import forks
from fedmocha.core.arrays import Array
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.job import Job, Option
from fedmocha.core.limits import check_device_name
from fedmocha.device_agent.files.bounds import Bounds
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.device_agent.link import credential
from fedmocha.device_agent.link.daemon import Daemon
from fedmocha.device_agent.link.state import (
    MODEL_FILE,
    saved_model,
    saved_state,
    stored_disclosures,
)
from fedmocha.device_agent.machine import Agent
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.registry import checked
from fedmocha.models.forecasting import forecast, outlook_of
from fedmocha.models.model import Model
from fedmocha.preprocessing.windows import parse_window
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import holding, read_or_create
from fedmocha.tables.alignment import aligned
from fedmocha.tables.declarations import Columns, private_columns
from fedmocha.tables.file_names import FileNames

_NAME_FILE = "device.name"
_SECONDS_BETWEEN_LOOKS = 0.5


class _Inheritance(forks.Watcher):
    """What a forked child has of a device: its model, and each later one that the parent saves."""

    def __init__(self, daemon: Daemon, folder: Path) -> None:
        self.in_child = False
        self._daemon, self._folder = daemon, folder.absolute()
        forks.watch(self)

    def after_fork(self) -> None:
        self.in_child, self._model = True, self._daemon.model
        self._stamp, self._look_at = self._saved_stamp(), 0.0

    @property
    def model(self) -> Model | None:
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + _SECONDS_BETWEEN_LOOKS
            if (stamp := self._saved_stamp()) != self._stamp:
                self._stamp, self._model = stamp, saved_model(self._folder) or self._model
        return self._model

    def _saved_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = (self._folder / MODEL_FILE).stat()
            return status.st_ino, status.st_mtime_ns
        return None


class Device:
    """Trains from when it is made until it is closed. Any thread may call any method.

    The keywords are the options of `fedmocha agent`, with times in seconds and `max_memory` in MiB.
    With a `file` it follows that; otherwise it has the rows that are given to `add`.
    In a forked child it only predicts.
    """

    @forks.deferred()
    def __init__(
        self,
        state: str | os.PathLike[str],
        join: str | Invite | None = None,
        name: str | None = None,
        *,
        file: str | os.PathLike[str] | None = None,
        label: str | None = None,
        ignore: Sequence[str] = (),
        columns: Columns = None,
        positive: str | None = None,
        min_rows: int = 10,
        max_rows: int | None = None,
        max_memory: int | None = None,
        max_work: float = 600.0,
        give_up_after: float = math.inf,
        coordinator: str | None = None,
        insecure: bool = False,
        epsilon: float | None = None,
        delta: float = Job.delta,
        window: str | None = None,
    ) -> None:
        folder, ignore = Path(state), [ignore] if isinstance(ignore, str) else ignore
        Option(int, "", least=0).check("`min_rows=`", min_rows)
        if max_rows is not None:
            Option(int, "", least=max(min_rows, 1)).check("`max_rows=`", max_rows)
        if window is not None:
            parse_window(window)
            if epsilon is None:
                raise InputError(
                    "on a device, `window=` is the unit of privacy, and needs `epsilon=`: without "
                    "that, give it to the coordinator alone"
                )
        if checked(Job(epsilon=epsilon, delta=delta, window=window)).epsilon:
            columns = private_columns(columns)
            if max_rows is not None:
                raise InputError(
                    "`epsilon=` cannot be combined with `max_rows=`: one row would push another out"
                )
        positive = None if positive is None else str(positive)
        self._added: AddedRows | None = None
        files, table, trouble, room = None, None, None, room_for_rows(max_memory)
        if file is not None and name is None:
            name = FileNames(Path(file)).device_name
        if name is not None:
            check_device_name(name)
        invite = _invite(folder, join, coordinator, insecure)
        with ExitStack() as stack:
            stack.enter_context(holding(folder))
            self.name: str = name or _remembered_name(folder)
            finish_forgetting(folder)
            bounds = Bounds(max_rows, room, private=bool(epsilon))
            source: FollowedRows | BoundedRows
            if file is None:
                read_or_create(folder / _NAME_FILE, lambda: self.name)
                self._added = AddedRows(folder, label, ignore, columns, max_rows, bool(epsilon))
                stack.callback(self._added.close)
                table = (source := BoundedRows(self._added, bounds)).read()
            else:
                source = files = FollowedRows(
                    Path(file), folder, label=label, ignore=ignore, columns=columns, bounds=bounds
                )
                stack.callback(files.close)
                try:
                    table = files.read()
                except InputError as error:
                    # A device that has been at work goes on with its model until the file is back.
                    if saved_model(folder) is None:
                        raise
                    trouble = error
            nonce = secrets.randbits(31)
            if epsilon:
                from fedmocha.methods.private.budget import Budget
                from fedmocha.methods.private.dropping import let_go
                from fedmocha.methods.private.folder import private_holder

                budget = Budget(epsilon, delta)
                holder = private_holder(folder, self.name, table, budget, window or "", positive)
                agent = Agent(holder, nonce)
                bounds.spare = partial(let_go, holder.account, window or "", positive)
            else:
                import_module("fedmocha.kernels")  # Stale ones are refused before the device joins.
                agent = ordinary_agent(
                    self.name,
                    table,
                    nonce,
                    positive=positive,
                    min_rows=min_rows,
                    max_memory=room,
                    saved=saved_state(folder),
                    model=saved_model(folder),
                    disclosures=stored_disclosures(folder),
                )
            if trouble:
                agent.cannot_read(trouble)
            obedient = Forgetful(source, files, agent.holder, folder)
            self._daemon = Daemon(agent, obedient, invite, folder, max_work)
            self._resources = stack.pop_all()
        self._files = files
        self._predictor: tuple[Model, Predictor] | None = None
        self._folder, self._give_up_after = folder.absolute(), give_up_after
        self._running: Future[str] | None = None
        self._closed, self._starting = False, threading.Lock()
        self._inheritance = _Inheritance(self._daemon, folder)
        # One without rows would count as joined, and the fleet might start without waiting for any.
        if table is not None or trouble:
            self._start()

    def _check_process(self) -> None:
        if self._inheritance.in_child:
            raise FedmochaError(
                "this device belongs to the process that made it: a forked child can predict with "
                "it, or open a `Device` of its own on another folder"
            )

    def _start(self) -> "Future[str]":
        self._check_process()
        with self._starting:
            if self._closed:
                raise FedmochaError("the device is closed")
            if self._running is None:
                self._running = asyncio.run_coroutine_threadsafe(self._serve(), forks.event_loop())
            return self._running

    async def _serve(self) -> str:
        goodbye = await self._daemon.serve(self._give_up_after)
        return "stopped" if goodbye is None else goodbye.reason

    def add(self, rows: Rows, labels: Any) -> None:
        """Rows to learn from, each with a label or a quantity. They are stored once it
        returns, and not at all if it raises."""
        self._check_process()
        if self._added is None:
            raise InputError("this device follows a file: append its rows to that")
        if self._closed:
            raise FedmochaError("the device is closed")
        if self._running and self._daemon.ended:
            self._running.result()  # Raises the fault that ended it, before anything is stored.
        self._added.add(rows, labels)
        self._daemon.poke()
        with suppress(FedmochaError):  # Another thread has closed it, and the rows are stored.
            self._start()

    def vouch(self, last: int | Literal["all"]) -> None:
        """Tell a private device that so many of its last rows have never been spent, where it
        cannot tell that by itself. Any row before those counts as spent."""
        from fedmocha.methods.private.vouching import give_word

        self._check_process()
        if last != "all":
            Option(int, "", least=0).check("`last`", last)
        give_word(self._folder, last)
        self._daemon.poke()

    def forget(self) -> None:
        """Erase the rows that were added, or kept from rotated files. They are off the disk once it
        returns. The model stays until the fleet sends the next."""
        self._check_process()
        forget(self._folder, self._daemon.poke)

    @property
    def model(self) -> Predictor | None:
        """The latest, which may be from before a restart; None until there is one."""
        if self._daemon.last_fit and not self._inheritance.in_child:
            self._daemon.last_fit.result()
        model = (self._inheritance if self._inheritance.in_child else self._daemon).model
        if model is not None and (self._predictor is None or self._predictor[0] is not model):
            self._predictor = model, Predictor(model)
        return self._predictor[1] if self._predictor else None

    def wait_for_model(self, timeout: float | None = None) -> Predictor:
        """Until the model has had the rows added so far. If time runs out, the latest is returned,
        and without any that is a `TimeoutError`. A device that was refused raises why."""
        running = self._start()
        self._daemon.wait_for_model(timeout)
        if self._daemon.ended and (error := running.exception()):
            raise error
        if (model := self.model) is None:
            if self._daemon.ended:
                raise FedmochaError(f"the device has ended without a model: {running.result()}")
            raise TimeoutError(f"no model has come in {timeout:g} s: {self._daemon.situation}")
        return model

    def sync(self, timeout: float | None = None) -> str:
        """Do the work that is useful now and take the newest model, without waiting for other
        devices. Returns the fleet's situation in words. If the coordinator is out of reach for ten
        seconds that is a `FedmochaError`, and if time runs out at work a `TimeoutError`."""
        if timeout is not None:
            Option(float, "", above=0).check("`timeout`", timeout)
        running = self._start()
        return self._daemon.visit(timeout) or running.result()

    def predict(self, rows: Rows, *, as_is: bool = False) -> NDArray[Any]:
        return self._latest().predict(rows, as_is=as_is)

    def predict_proba(self, rows: Rows, *, as_is: bool = False) -> Array:
        return self._latest().predict_proba(rows, as_is=as_is)

    def predict_interval(
        self, rows: Rows, interval: float = 0.9, *, as_is: bool = False
    ) -> tuple[Array, Array]:
        return self._latest().predict_interval(rows, interval=interval, as_is=as_is)

    def forecast(self, interval: float = 0.9) -> dict[str, NDArray[Any]]:
        """As a loaded model's `forecast`, from the rows that the device has been given."""
        self._check_process()
        self._latest()
        table = self._added.history() if self._added else self._daemon.rows()
        model = self._daemon.model
        if table is None or model is None:
            raise FedmochaError("the device has no rows to forecast from")
        if self._files and outlook_of(model).known:
            table = aligned([table, *self._files.future()])
        return forecast(model, table, None, interval)

    def _latest(self) -> Predictor:
        if (model := self.model) is None:
            raise FedmochaError("the device has no model yet: call `wait_for_model` first")
        return model

    def wait(self, timeout: float | None = None) -> str:
        """Until the device ends, and say why it did. Raises that instead, if it is a fault."""
        return self._start().result(timeout)

    def stop(self) -> None:
        """Ask it to end, without waiting. Safe in a signal handler."""
        if not self._inheritance.in_child:
            self._daemon.stop()

    def close(self) -> None:
        """Save, and let go of the state folder. `predict` goes on working."""
        if self._inheritance.in_child:
            return
        with self._starting:
            self._closed, running = True, self._running
        with self._resources:
            self.stop()
            if running and not running.done():
                running.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _invite(
    folder: Path, join: str | Invite | None, coordinator: str | None, insecure: bool
) -> Invite:
    addresses = () if coordinator is None else (Address.to_dial(coordinator),)
    if insecure and join is None:
        if not addresses:
            raise InputError("`insecure=` needs `coordinator=HOST:PORT`")
        return Invite(addresses)
    invite = Invite.parse(join) if isinstance(join, str) else join or credential.remembered(folder)
    if invite.operator:
        raise InputError("that invite is an operator's: a device's is made without --operator")
    if invite.insecure and not insecure:
        raise InputError("that invite has no TLS: to go without, say so with `insecure=`")
    return replace(invite, addresses=addresses or invite.addresses)


def _remembered_name(folder: Path) -> str:
    if not (folder / _NAME_FILE).exists():
        raise InputError("a new device needs a `name=`")
    return (folder / _NAME_FILE).read_text(encoding="utf-8")

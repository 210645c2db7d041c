"""Starting and ending the processes that carry the agents."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

from fedmocha.cli.local.shares import Assignment
from fedmocha.core.errors import FedmochaError
from fedmocha.core.memory import memory_explained


def _main(pipe: Connection) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    outcome = None
    with suppress(EOFError, ConnectionError):
        try:
            with memory_explained():
                threading.Thread(target=end_with_parent, daemon=True).start()
                from fedmocha.cli.local.packed import carry

                carry(pipe.recv)
        except FedmochaError as error:
            outcome = error
        pipe.send(outcome)


class Worker:
    def __init__(self) -> None:
        # Never forked: gRPC's threads would not survive it.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs,))
        self._process.start()
        theirs.close()

    def carry(self, assignment: Assignment) -> FedmochaError | None:
        """Blocks until its devices are done or one fails. Raises ChildProcessError if it dies."""
        try:
            # One that failed as it started has not waited for this, and has left its reason.
            with suppress(ConnectionError):
                self._pipe.send(assignment)
            outcome: FedmochaError | None = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ChildProcessError from error
        return outcome

    def end(self) -> None:
        """It has nothing to save."""
        if self._process.is_alive():
            self._process.kill()
        self._process.join()


@contextmanager
def started(number: int) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        workers = []
        # Inherited, so that Ctrl-C reaches the coordinator alone, even while they start.
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for _ in range(number):
                workers.append(Worker())
                stack.callback(workers[-1].end)
        finally:
            signal.signal(signal.SIGINT, before)
        yield workers

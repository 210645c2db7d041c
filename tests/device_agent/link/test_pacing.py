"""The queue, the writer and the file watcher that keep a driver's work bounded."""

import asyncio

import pytest

from fedmocha.core.errors import FedmochaError, PeerError
from fedmocha.core.token_bucket import TokenBucket
from fedmocha.protocol.messages import EvaluateRequest, FitRequest, Setup
from fedmocha.protos.mailbox import Mailbox
from fedmocha.storage.autosave import Autosave


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_device_that_never_reads_is_owed_only_the_newest_request_of_each_kind():
    async def drain():
        mailbox = Mailbox()
        mailbox.put(Setup, "stage 1")
        for number in range(1000):
            mailbox.put(FitRequest, f"order {number}")
            mailbox.put(EvaluateRequest, f"offer {number}")
        mailbox.put(Setup, "stage 2")
        mailbox.put(FitRequest, "last order")
        return [await mailbox.take() for _ in range(4)]

    assert asyncio.run(drain()) == ["stage 1", "offer 999", "stage 2", "last order"]


def test_other_messages_cannot_pile_up_for_ever():
    mailbox = Mailbox()
    with pytest.raises(PeerError, match="waiting"):
        for _ in range(1000):
            mailbox.put(Setup, None)


def test_an_allowance_gives_a_burst_and_then_a_steady_rate():
    allowance, permitted = TokenBucket(burst=3, period=10), []
    for now in range(45):
        if allowance.wait(now) == 0:
            allowance.spend(now)
            permitted.append(now)
    assert permitted == [0, 1, 2, 10, 20, 30, 40]


class Disk:
    def __init__(self, period):
        self.revision, self.written, self.full, self.attempts = 0, [], False, 0
        self.keeper = Autosave(lambda: self.revision, self._prepare, burst=1, period=period)

    def _prepare(self):
        def write(revision=self.revision):
            self.attempts += 1
            if self.full:
                raise FedmochaError("no space left")
            self.written.append(revision)

        return write

    async def change(self, **how):
        self.revision += 1
        self.keeper.poke(**how)
        await asyncio.sleep(0)


def test_a_keeper_writes_rarely_but_at_once_when_urged_and_at_the_end():
    async def story():
        disk = Disk(period=3600)
        async with disk.keeper.running():
            await disk.change()
            await until(lambda: disk.written)
            for _ in range(100):
                await disk.change()
            await disk.change(urgent=True)
            await until(lambda: len(disk.written) == 2)
            await disk.change()
        return disk.written

    assert asyncio.run(story()) == [1, 102, 103]


def test_a_full_disk_is_reported_once_and_tried_again(caplog):
    async def story():
        disk = Disk(period=0.01)
        async with disk.keeper.running():
            disk.full = True
            await disk.change()
            await until(lambda: disk.attempts >= 3)
            disk.full = False
            await until(lambda: disk.written == [1])
            assert caplog.text.count("no space left") == 1
            disk.full = True
            await disk.change()

    with pytest.raises(FedmochaError, match="no space left"):
        asyncio.run(story())

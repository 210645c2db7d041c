"""A program that forks while its device trains: `forking.py FOLDER INVITE FORKS`."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

from fedmocha.api import Device, FedmochaError
from fedmocha.storage.folder import FolderInUse

folder, invite, forks = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
random = np.random.default_rng(0)


def rows(count):
    x = random.normal(size=(count, 3))
    return x, (x[:, 0] > 0).astype(int)


def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind:
        return True
    return False


def use_the_inherited_device():
    signal.alarm(100)
    assert device.predict([[3, 0, 0], [-3, 0, 0]]).tolist() == [1, 0]
    assert raises(FedmochaError, device.add, *rows(5))
    assert raises(FedmochaError, device.vouch, 1)
    assert raises(FedmochaError, device.wait) and raises(FedmochaError, device.wait_for_model)
    device.stop()


def train_another(name):
    use_the_inherited_device()
    with Device(folder / name, invite, name) as own:
        own.add(*rows(60))
        assert own.wait_for_model(90).predict([3, 0, 0]).tolist() == [1]


def feed():
    while not enough.wait(0.005):
        device.add(*rows(5))
        added.append(5)


def keep_up_with_the_parent():
    first = device.model
    use_the_inherited_device()
    while device.model is first:
        time.sleep(0.05)


enough, added = threading.Event(), [60]
with Device(folder / "parent", invite, "parent") as device:
    device.add(*rows(60))
    device.wait_for_model(90)
    feeder = threading.Thread(target=feed, daemon=True)
    feeder.start()
    for _ in range(forks):
        if (child := os.fork()) == 0:
            use_the_inherited_device()
            sys.exit()  # Through the `with` block, and the whole of Python's shutdown.
        assert os.waitpid(child, 0)[1] == 0
    context, names = multiprocessing.get_context("fork"), range(1 + forks // 100)
    workers = [context.Process(target=train_another, args=[f"c{i}"]) for i in names]
    workers.append(context.Process(target=keep_up_with_the_parent))
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    enough.set()
    feeder.join()
    assert raises(ChildProcessError, os.wait)
    device.wait_for_model(90)
    print(sum(added), flush=True)

    # As a daemon does: the parent vanishes, and its child takes the folder over.
    checked, tell = os.pipe()
    if os.fork():
        os.read(checked, 1)
        os._exit(0)
    signal.alarm(100)
    assert raises(FolderInUse, Device, folder / "parent")
    os.write(tell, b".")
    with Device(folder / "parent") as heir:
        heir.add(*rows(60))
        heir.wait_for_model(90)
        print("taken over", flush=True)

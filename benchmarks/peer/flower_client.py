"""Flower's devices, on its raw `Client`, which is quicker than `NumPyClient`.

Arguments: idle PORT DEVICES, or learn PORT ROWS.npz RECIPE FITS MODEL.npz
"""

import json
import sys
import threading

import numpy as np
from flwr.client import Client, start_client
from flwr.common import Code, FitRes, Parameters, Status

from benchmarks.peer.certificates import certificates
from benchmarks.peer.counting import WEIGHTS, counted
from benchmarks.peer.personalised import Recipe, Strategy, signed_rows


def _result(upload):
    return FitRes(Status(Code.OK, ""), Parameters([upload], ""), 1, {})


class Idle(Client):
    def __init__(self, replies):
        self._replies = replies

    def fit(self, ins):
        self._replies.append(None)
        return _result(bytes(4 * WEIGHTS))


class Learning(Client):
    """The first round agrees on the columns' means. The model is written after `fits` more."""

    def __init__(self, file, recipe, fits, out):
        with np.load(file) as data:
            self._x, self._y = data["X"], data["y"]
        self._recipe, self._fits, self._out = recipe, fits, out
        self._strategy = None

    def fit(self, ins):
        if not ins.parameters.tensors:
            return _result(self._x.mean(axis=0).tobytes())
        average = np.frombuffer(ins.parameters.tensors[0], np.float32)
        if self._strategy is None:
            self._centre = average
            self._strategy = Strategy(signed_rows(self._x, self._y, average), self._recipe)
            average = self._strategy.model
        upload = self._strategy.fit(average)
        self._fits -= 1
        if self._fits == 0:
            coef, intercept = self._strategy.linear(self._centre)
            np.savez(self._out, coef=[coef], intercept=[intercept])
            print("written", flush=True)
        return _result(upload.tobytes())


def _join(port, client):
    trust = {"root_certificates": tls[0]} if (tls := certificates()) else {"insecure": True}
    start_client(server_address=f"127.0.0.1:{port}", client=client, **trust)


def idle(port, devices):
    replies = counted()
    threads = [
        threading.Thread(target=_join, args=(port, Idle(replies))) for _ in range(int(devices))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def learn(port, file, recipe, fits, out):
    _join(port, Learning(file, Recipe(*json.loads(recipe)), int(fits), out))


if __name__ == "__main__":
    {"idle": idle, "learn": learn}[sys.argv[1]](*sys.argv[2:])

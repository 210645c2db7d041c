"""Seconds and bytes until HAR's test error is under 0.6%, with a process a device on 3G links.

Each system is stopped at its first round under that error, found beforehand without a network.
Flower also gets the best recipe of a grid, chosen on the test rows; fedmocha has one λ. The clock
runs from the first handshake until every device has written its model, and those files are scored.
"""

import json
import time
from contextlib import ExitStack
from itertools import product

import numpy as np

from benchmarks import flower, har
from benchmarks.peer.personalised import Recipe, Strategy, signed_rows
from benchmarks.processes import Processes, free_port
from benchmarks.proxy import Proxy
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.protos.address import Address
from fedmocha.protos.client import Client
from fedmocha.protos.invite import OPERATOR_FILE
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import NETWORKS, World
from fedmocha.tables.writers import write_fleet

TARGET = 0.006
JOB = {"lam": 5e-4, "scale": "center", "loss": "hinge", "regularizer": "covariance"}
GRIDS = {
    "SGD": [Recipe(*each, 20) for each in product(("mean", "ditto"), (0.01, 0.03), (0.1, 0.3))],
    "Newton": [Recipe("newton", pull) for pull in (0.001, 0.003, 0.01, 0.03, 0.1)],
}
_MOST_ROUNDS = 20
_SECONDS_TO_SUMMARISE = 3
_LINK = NETWORKS["3g"]


def _tables(phones):
    return {name: Table(phone.x, None, phone.y) for name, phone in phones.items()}


def fedmocha_rounds(phones):
    def reached(coordinator):
        model = coordinator.model()
        models = zip(model.devices, zip(model.coef, model.intercept, strict=True), strict=True)
        return bool(har.error(phones, dict(models)) < TARGET)

    job = Job(**JOB, max_rounds=_MOST_ROUNDS)
    coordinator = simulate(_tables(phones), job, World(_LINK), reached)
    return coordinator.round if reached(coordinator) else None


def _errors(phones, recipe):
    centre = np.mean([phone.x.mean(axis=0) for phone in phones.values()], axis=0)
    strategies = [Strategy(signed_rows(p.x, p.y, centre), recipe) for p in phones.values()]
    average = strategies[0].model
    while True:
        average = np.mean([strategy.fit(average) for strategy in strategies], axis=0)
        models = (strategy.linear(centre) for strategy in strategies)
        yield har.error(phones, dict(zip(phones, models, strict=True)))


def tune(phones, grid):
    """The recipe that gets there first, and its rounds; or the closest one, and None."""
    runs = {recipe: _errors(phones, recipe) for recipe in grid}
    for rounds in range(1, _MOST_ROUNDS + 1):
        error, recipe = min((next(run), recipe) for recipe, run in runs.items())
        if error < TARGET:
            return recipe, rounds
    return recipe, None


def _outcome(phones, proxy, files):
    done_at, models = max(file.stat().st_mtime for file in files.values()), {}
    for name, file in files.items():
        with np.load(file) as model:
            models[name] = model["coef"][0], model["intercept"][0]
    kilobytes = proxy.bytes_until(done_at) / len(phones) / 1e3
    return done_at - proxy.opened_at, kilobytes, f"{har.error(phones, models):.2%}"


def run_fedmocha(phones, rounds, *, joined_before):
    """Devices that have `joined_before` did so with a coordinator that then waited for one more.
    It is started again, and asks them all for their summaries anew."""
    port, options = free_port(), JOB | {"max_rounds": rounds}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with ExitStack() as link, Processes() as processes:
        proxy = link.enter_context(Proxy(port, _LINK, len(phones)).running())
        first = processes.coordinator(len(phones) + joined_before, *flags, port=port)
        invite = processes.invite(len(phones), Address("127.0.0.1", proxy.port))
        paths = write_fleet(processes.folder / "rows", _tables(phones), "npz")
        files = {name: processes.agent(path, invite)[1] for name, path in paths.items()}
        if joined_before:
            with Client.from_state(processes.state) as client:
                processes.wait_for(lambda: client.status(0).connected_devices == len(phones))
            time.sleep(_SECONDS_TO_SUMMARISE)
            link.close()
            processes.kill(first)
            (processes.state / OPERATOR_FILE).unlink()  # By which it is seen to be up.
            processes.coordinator(len(phones), *flags, port=port)
            proxy = link.enter_context(Proxy(port, _LINK, len(phones), proxy.port).running())
        processes.wait_for(lambda: all(file.exists() for file in files.values()), every=0.2)
        return _outcome(phones, proxy, files)


def start_flower_device(processes, port, name, phone, recipe, fits):
    """Returns the process, which prints a line once it has written its model, and that file."""
    rows, model = processes.folder / f"{name}.npz", processes.folder / f"model-{name}.npz"
    np.savez(rows, X=phone.x, y=phone.y)
    arguments = ("learn", port, rows, json.dumps(recipe), fits, model)
    return flower.start(processes, "flower_client", *arguments), model


def run_flower(phones, recipe, fits, *, tls):
    with Processes() as processes:
        if tls:
            flower.secure(processes)
        _, port = flower.server(processes, len(phones), fits + 1, len(phones))
        with Proxy(port, _LINK, len(phones)).running() as proxy:
            devices = {
                name: start_flower_device(processes, proxy.port, name, phone, recipe, fits)
                for name, phone in phones.items()
            }
            for process, _ in devices.values():
                process.stdout.readline()
            return _outcome(phones, proxy, {name: file for name, (_, file) in devices.items()})


def report(seeds=(0, 1, 2)):
    never = f"over {_MOST_ROUNDS}"
    header("Split", "fedmocha, rounds", *(f"Flower with {name}, rounds" for name in GRIDS))
    plans = []
    for seed in seeds:
        phones = har.split(seed)
        ours, theirs = fedmocha_rounds(phones), [tune(phones, g) for g in GRIDS.values()]
        row(seed, ours or never, *(rounds or never for _, rounds in theirs))
        plans.append((seed, phones, ours, theirs))
    seed, phones, ours, theirs = plans[0]
    header(f"Split {seed}", "Rounds", "Seconds", "kB a device", "Test error")
    for name, joined_before in (("fedmocha", False), ("fedmocha, joined before", True)):
        outcome = run_fedmocha(phones, ours or _MOST_ROUNDS, joined_before=joined_before)
        row(name, ours or never, *outcome)
    for (recipe, rounds), tls in product(theirs, (True, False)):
        outcome = run_flower(phones, recipe, rounds or _MOST_ROUNDS, tls=tls)
        row(f"Flower, {'with' if tls else 'no'} TLS: {recipe}", rounds or never, *outcome)

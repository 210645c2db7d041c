"""Private training beside DP-SGD, over five 75/25 splits.

The rival is the best of MR-MTL (Liu and others, 2022), training alone and FedAvg. Each takes 200
rounds of one epoch, and has its step, its pull and its clipping chosen on the test rows, and
its columns centred, at no charge.
"""

import math
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp

from benchmarks.data import HAR_SITTING, arrays
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.data.table import Declaration, Table
from fedmocha.methods.private.finish import finish
from fedmocha.methods.private.mechanism import Batch
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World

EPSILONS, SPLITS = (0.5, 1, 2, 6), 5
DELTAS = {"vehicle": 1e-7, "school": 1e-3, "har": 1e-7}
ROUNDS, BATCH = 200, 64
# A pull of 0 is training alone, and an infinite one is FedAvg.
RECIPES = list(product((0.001, 0.003, 0.01, 0.03, 0.1, 0.3), (0, 0.1, 1, math.inf), (0.5, 3)))


def split(name, seed):
    """Training and test rows by device. Columns lie within ±1, and School's score in [0, 1]."""
    x, y, task = arrays(name)
    x, y = x.astype(float), y.astype(float)
    if name == "har":
        y = np.where(y == HAR_SITTING, 1.0, -1.0)
    if name == "school":
        per_cent = np.isin(np.arange(x.shape[1]), (3, 4))
        x, y = 2 * x / np.where(per_cent, 100, 1) - 1, (y - 1) / 69
    random = np.random.default_rng(seed)
    shuffled = [random.permutation(np.flatnonzero(task == t)) for t in np.unique(task)]
    parts = [np.split(each, [len(each) * 3 // 4]) for each in shuffled]
    return [[(x[each[side]], y[each[side]]) for each in parts] for side in (0, 1)]


def error(models, test, quantity):
    """Over all test rows: mistakes in %, or 100 × the squared error. Models may be stacked."""
    pairs = list(zip(models, test, strict=True))
    scores = np.concatenate([w[..., :-1] @ x.T + w[..., -1:] for w, (x, _) in pairs], axis=-1)
    y = np.concatenate([y for _, y in test])
    return 100 * np.mean((scores - y) ** 2 if quantity else scores * y <= 0, axis=-1)


def ours(train, epsilon, delta, quantity):
    """The released models, the finished ones, and the rounds."""
    columns = {f"x{i}": Declaration(range=(-1, 1)) for i in range(train[0][0].shape[1])}
    target = Declaration(range=(0, 1)) if quantity else Declaration("category", ("-1", "1"))
    blank = Table(None, None, None, declared=columns, declared_target=target)
    tables = {str(t): replace(blank, numbers=x, target=y) for t, (x, y) in enumerate(train)}
    coordinator = simulate(tables, Job(epsilon=epsilon, delta=delta), World.instant())
    model, fleets = coordinator.model(), coordinator.training.strategy.model_updates().fleet.weights
    released = np.column_stack([model.coef, model.intercept])
    return released, finished(train, fleets.astype(float), quantity), coordinator.round


def finished(train, fleets, quantity):
    """As each device would. A quantity is learned around the middle of its range."""
    middle = 0.5 * quantity
    models = [finish(Batch(x, y[:, None] - middle, quantity), fleets)[0] for x, y in train]
    return np.array(models) + middle * np.eye(len(models[0]))[-1]


def noise_for(epsilon, delta, rate, steps):
    """By the Rényi accounting of the sampled Gaussian, at whole orders."""
    orders, k = np.r_[2:64, 64:257:16][:, None], np.arange(257)
    with np.errstate(all="ignore"):
        ways = gammaln(orders + 1) - gammaln(k + 1) - gammaln(orders - k + 1)
        ways = np.where(
            k <= orders, ways + k * np.log(rate) + (orders - k) * np.log1p(-rate), -np.inf
        )
    alpha = orders[:, 0]

    def excess(sigma):
        renyi = steps * logsumexp(ways + k * (k - 1) / (2 * sigma**2), axis=1) / (alpha - 1)
        return (renyi + np.log1p(-1 / alpha) - np.log(delta * alpha) / (alpha - 1)).min() - epsilon

    return brentq(excess, 0.3, 1e4, rtol=1e-3)


def rival(train, delta, quantity, seed):
    """Devices × epsilons × recipes × weights. All share their batches and their draws of noise."""
    random = np.random.default_rng(seed)
    rate, pull, clip = np.array(RECIPES, np.float32).T[:, :, None]
    averaging, pull = np.isinf(pull), np.nan_to_num(pull, posinf=0)
    devices, centre = [], np.concatenate([x for x, _ in train]).mean(axis=0)
    for x, y in train:
        chance = min(BATCH / len(y), 0.5)
        steps = round(1 / chance)
        noise = np.float32([noise_for(e, delta, chance, steps * ROUNDS) for e in EPSILONS])
        z = np.column_stack([x - centre, np.ones(len(x))]).astype(np.float32)
        devices.append((z, np.float32(y), np.linalg.norm(z, axis=1), chance, steps, noise))
    w = np.zeros((len(train), len(EPSILONS), len(RECIPES), z.shape[1]), np.float32)
    for _ in range(ROUNDS):
        mean = w.mean(axis=0)
        w = np.where(averaging, mean, w)
        for own, (z, y, lengths, chance, steps, noise) in zip(w, devices, strict=True):
            for _ in range(steps):
                batch = np.flatnonzero(random.random(len(y)) < chance)
                scores, bound = own @ z[batch].T, clip / lengths[batch]
                slopes = scores - y[batch] if quantity else -y[batch] * (scores * y[batch] < 1)
                draw = random.standard_normal(z.shape[1], np.float32) * clip * noise[:, None, None]
                gradient = (slopes.clip(-bound, bound) @ z[batch] + draw) / (chance * len(y))
                own -= rate * (gradient + pull * (own - mean))
    w = np.where(averaging, w.mean(axis=0), w)
    w[..., -1] -= w[..., :-1] @ centre
    return w


def report():
    header("Data", "Models", *(f"ε = {each}" for each in EPSILONS), "Alone, with no privacy")
    for name, delta in DELTAS.items():
        quantity, rivals, released, done, alone, rounds = name == "school", [], [], [], [], []
        for seed in range(SPLITS):
            train, test = split(name, seed)
            rivals.append(error(rival(train, delta, quantity, seed), test, quantity))
            runs = [ours(train, epsilon, delta, quantity) for epsilon in EPSILONS]
            released.append([error(each[0], test, quantity) for each in runs])
            done.append([error(each[1], test, quantity) for each in runs])
            alone.append(error(finished(train, None, quantity), test, quantity))
            rounds += (each[2] for each in runs)
        behind = np.array(done) - np.array(alone)[:, None]
        errors = behind.mean(axis=0) / (behind.std(axis=0, ddof=1) / SPLITS**0.5 + 1e-12)
        row(name, "DP-SGD", *np.mean(rivals, axis=0).min(axis=1).tolist(), "")
        row("", f"Released, in {max(rounds)} rounds", *np.mean(released, axis=0).tolist(), "")
        row("", "Finished", *np.mean(done, axis=0).tolist(), float(np.mean(alone)))
        row("", "Finished less alone, in standard errors", *errors.round(1).tolist(), "")

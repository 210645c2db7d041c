"""A tuned `fit` and a one-row `predict`, beside scikit-learn's, on the same features."""

import multiprocessing
import pickle
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.data import arrays, fleet, shared
from benchmarks.interfaces import SIZES, made_up_classes
from benchmarks.league import LEAGUE, as_rows, truth
from benchmarks.release import printed_by
from benchmarks.table import header, row
from fedmocha.api import load_model
from fedmocha.core.job import Job
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.outline import Features
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.storage.model_file import write_model
from fedmocha.tables.fleet import read_fleet

_RELEASE = "0.2.0"
_TIMED_FIT = """
import pathlib, pickle, sys, time, warnings
from fedmocha import estimators
warnings.simplefilter("ignore")
kind, rows = getattr(estimators, sys.argv[1]), pickle.loads(pathlib.Path(sys.argv[2]).read_bytes())
kind(lam=1.0, max_rounds=1).fit(*rows)
start = time.perf_counter()
kind().fit(*rows)
print(time.perf_counter() - start)
"""


def _features(tables, options):
    schema = simulate(tables, Job(lam=1.0, max_rounds=1, **options), World.instant()).model().schema
    transform, own = Transform(schema, Features("standard")), as_rows(tables, schema).values()
    x = [transform.rows(each, None).matrix[:, :-1] for each in own]
    y = np.concatenate([truth(transform, each) for each in own])
    owner = np.repeat(np.arange(len(x)), [each.shape[0] for each in x])
    return sparse.vstack(x, "csr") if transform.sparse else np.vstack(x), y, owner


def _fleets():
    for name, options in LEAGUE.items():
        yield name, *_features(read_fleet(shared() / "league" / name / "train"), options)
    yield "School", *_features(fleet("school"), {})
    random = np.random.default_rng(0)
    x = random.normal(size=(2_000, 20))
    y = (x @ random.normal(size=(20, 50)) + random.gumbel(size=(2_000, 50))).argmax(axis=1)
    yield "50 classes", x, y, np.arange(2_000) % 4


def _by_scikit_learn(x, y, owner):
    """Each device alone, and once pooled. A class with too few rows to fold is left out."""
    alone = [np.flatnonzero(owner == each) for each in np.unique(owner)]
    for rows in [*alone, np.arange(len(y))] if len(alone) > 1 else alone:
        if y.dtype.kind == "f":
            RidgeCV(np.logspace(-2, 4, 13)).fit(x[rows], y[rows])
            continue
        rows = rows[np.bincount(y[rows])[y[rows]] >= 5]
        if len(np.unique(y[rows])) > 1:
            LogisticRegressionCV().fit(x[rows], y[rows])


def _seconds(fit, *inputs):
    start = time.perf_counter()
    fit(*inputs)
    return time.perf_counter() - start


def _by_the_release(kind, *rows):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.pickle")).write_bytes(pickle.dumps(rows))
        return float(printed_by(_TIMED_FIT, kind.__name__, path, release=_RELEASE))


def _with_many_values():
    """Each device has 5,000 rows of 14 numbers, and a category of 300 values."""
    random, owner = np.random.default_rng(0), np.arange(8).repeat(5_000)
    x, items = random.normal(size=(len(owner), 14)), random.zipf(1.3, len(owner)) % 300
    scores = x @ random.normal(size=14) + random.normal(size=300)[items]
    y = (scores + random.logistic(size=len(x)) > 0).astype(int)
    frame = pd.DataFrame(x).add_prefix("x").assign(item=[f"item {each}" for each in items])
    return frame, sparse.hstack([x, OneHotEncoder().fit_transform(items[:, None])], "csr"), y, owner


def _large_softmaxes():
    """scikit-learn is stopped once it has taken twice our time."""
    x, y, _ = arrays("har")
    fleets = {"One device of 10,299 x 561": ((x, y, np.zeros(len(y), int)), {})}
    fleets["rbf, on 24 x 1,500 rows"] = made_up_classes(*SIZES["large"]), {"kernel": "rbf"}
    header("Softmax", "fedmocha, s", "scikit-learn, s", "Times faster")
    for name, ((x, y, owner), options) in fleets.items():
        ours = _seconds(MultiTaskClassifier(**options).fit, x, y, owner)
        x = StandardScaler().fit_transform(x)
        if options:
            x = RBFSampler(gamma="scale", n_components=Job.components).fit_transform(x.astype("f"))
        rival = multiprocessing.get_context("fork").Process(
            None, _by_scikit_learn, "", (x, y, owner)
        )
        rival.start()
        theirs = _seconds(rival.join, 2 * ours)
        ended = not rival.is_alive()
        rival.kill()
        row(name, ours, *((theirs, theirs / ours) if ended else (f"over {theirs:.0f}", "over 2")))


def _predictions():
    random = np.random.default_rng(0)
    header("One row of", "`load_model().predict`, µs", "scikit-learn, µs", "Times faster")
    for columns, classes in ((20, 2), (561, 6)):
        x = random.normal(size=(600, columns))
        y = (x @ random.normal(size=(columns, classes))).argmax(axis=1)
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder, "model.npz"), MultiTaskClassifier(lam=0.1).fit(x, y).model_)
            models = load_model(Path(folder, "model.npz")), LogisticRegression().fit(x, y)
        ours, theirs = (
            min(timeit.repeat(lambda m=each, one=x[:1]: m.predict(one), number=1000)) * 1e3
            for each in models
        )
        row(f"{columns} columns, {classes} classes", ours, theirs, theirs / ours)


def report():
    warnings.simplefilter("ignore")
    header("Fleet", "fedmocha, s", "scikit-learn, s", "Times faster", f"{_RELEASE}, s")
    fleets = [(name, x, x, *rest) for name, x, *rest in _fleets()]
    for name, x, features, y, owner in [*fleets, ("300 values", *_with_many_values())]:
        kind = MultiTaskRegressor if y.dtype.kind == "f" else MultiTaskClassifier
        kind(lam=1.0, max_rounds=1).fit(x, y, owner)  # Loads the kernels.
        ours = _seconds(kind().fit, x, y, owner)
        theirs = _seconds(_by_scikit_learn, features, y, owner)
        row(name, ours, theirs, theirs / ours, _by_the_release(kind, x, y, owner))
    _large_softmaxes()
    _predictions()

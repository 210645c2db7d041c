"""Accuracy on real fleets, beside what users would do instead, on the same rows and features.

"Alone" is each device with no federation. "Pooled" has every row in one place, and the device as a
feature. Errors are means over devices, and nothing is chosen on the test rows.
"""

import time
import warnings

import numpy as np
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV

from benchmarks.data import HAR_SITTING, fleet, shared
from benchmarks.table import header, row
from fedmocha.core.job import Job
from fedmocha.core.metrics import choices
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.windows import blended, labelled_windows, scoring_windows
from fedmocha.protocol.outline import Features
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.studies.accuracy import split
from fedmocha.tables.fleet import read_fleet

LEAGUE = {"phones": {"window": "128"}, "pockets": {}, "stores": {}, "reviews": {}}
# Streams that are judged on every row, and not only on the windows that have one label.
BY_ROW = {"wrists": {"window": "2.5s"}}
# Split at random, as the paper does: the options, and how many splits.
PAPER = {"vehicle": ({}, 3), "har": ({"positive": str(HAR_SITTING)}, 3), "school": ({}, 3)}
_MOST_TREE_COLUMNS = 2_000


def _cases():
    for name, options in (LEAGUE | BY_ROW).items():
        folder = shared() / "league" / name
        yield name, options, [(read_fleet(folder / "train"), read_fleet(folder / "test"))]
    for name, (options, count) in PAPER.items():
        splits = [split(fleet(name), (0, number), False) for number in range(count)]
        yield name, options | {"split": "random"}, splits
    yield "vehicle, in order", {}, [_in_order(fleet("vehicle").items())]


def _in_order(tables):
    """The last quarter of each class is the test."""
    train, test = {}, {}
    for name, table in tables:
        late = np.zeros(len(table), bool)
        for label in np.unique(table.target):
            own = np.flatnonzero(table.target == label)
            late[own[len(own) - len(own) // 4 :]] = True
        train[name], test[name] = (table.take(np.flatnonzero(each)) for each in (~late, late))
    return train, test


def as_rows(tables, schema):
    """Under a window, those that have one label throughout."""
    if not schema.window:
        return tables
    return {name: labelled_windows(each, schema) for name, each in tables.items()}


def truth(transform, table):
    targets = transform.targets(table, None)
    if not transform.schema.classes:
        return targets[0] + transform.target_centre
    return choices(targets)


def _error(schema, predicted, actual):
    if schema.classes:
        return 100 * np.mean(predicted != actual)
    return np.sqrt(np.mean((predicted - actual) ** 2))


def _chosen(scores):
    """A row without scores gets no class, and so is wrong."""
    return np.where(np.isnan(scores[0]), -1, choices(scores))


def ours(train, test, by_row=False, **options):
    """The error, and the model."""
    model = simulate(train, Job(**options), World.instant()).model()
    errors = []
    for name, table in (test if by_row else as_rows(test, model.schema)).items():
        scores = model.scores(table, name)
        predicted = _chosen(scores) if model.schema.classes else scores[0]
        errors.append(_error(model.schema, predicted, truth(model.transform, table)))
    return np.mean(errors), model


def _predicted(rival, x, places):
    """With `places`, a rival's windows answer for a stream's rows just as ours do."""
    if places is None:
        return rival.predict(x)
    chances = blended(rival.predict_proba(x).T, places)
    return np.where(np.isnan(places), -1, rival.classes_[chances.argmax(axis=0)])


def _fitted(schema, trees, x, y):
    if not schema.classes:
        return (HistGradientBoostingRegressor() if trees else RidgeCV(np.logspace(-2, 4, 13))).fit(
            x, y
        )
    counts = np.unique(y, return_counts=True)[1]
    if len(counts) < 2:
        return DummyClassifier().fit(x, y)
    if trees:
        leaf = min(20, max(len(y) // 20, 2))
        return HistGradientBoostingClassifier(min_samples_leaf=leaf, early_stopping=False).fit(x, y)
    linear = LogisticRegression(max_iter=300)
    if counts.min() < 3:
        return linear.fit(x, y)
    return GridSearchCV(linear, {"C": [0.01, 0.1, 1, 10]}, cv=3).fit(x, y)


def rivals(train, test, schema, by_row=False):
    """Alone and pooled, each linear and with trees. NaN where trees have too many columns."""
    transform = Transform(schema, Features("standard", trend=True))

    def inputs(table):
        return transform.rows(table, None).matrix

    def with_device(x, device):
        own = np.tile(np.arange(len(train)) == device, (x.shape[0], 1))
        return sparse.hstack([x, own], "csr") if sparse.issparse(x) else np.hstack([x, own])

    old = [(inputs(each), truth(transform, each)) for each in as_rows(train, schema).values()]
    new, actual, errors = [], [], []
    for table in (test if by_row else as_rows(test, schema)).values():
        scored, places = scoring_windows(table, schema) if by_row else (table, None)
        new.append((inputs(scored), places))
        actual.append(truth(transform, table))
    stack = sparse.vstack if transform.sparse else np.vstack
    for pooled, trees in ((False, False), (False, True), (True, False), (True, True)):
        if trees and transform.size > _MOST_TREE_COLUMNS:
            errors.append(np.nan)
            continue
        if pooled:
            x = stack([with_device(x, t) for t, (x, _) in enumerate(old)])
            model = _fitted(schema, trees, x, np.concatenate([y for _, y in old]))
            found = (_predicted(model, with_device(x, t), at) for t, (x, at) in enumerate(new))
        else:
            found = (
                _predicted(_fitted(schema, trees, *own), *asked)
                for own, asked in zip(old, new, strict=True)
            )
        errors.append(np.mean([_error(schema, p, y) for p, y in zip(found, actual, strict=True)]))
    return errors


def report():
    warnings.simplefilter("ignore")
    titles = ("Alone, linear", "Alone, trees", "Pooled, linear", "Pooled, trees")
    header(
        "Fleet", "Default", "`--model auto`", "Its choice", *titles, "CPU s: default, auto, rivals"
    )
    for name, options, splits in _cases():
        errors, choices, seconds = [], set(), np.zeros(3)
        by_row = name in BY_ROW
        for train, test in splits:
            hashes = [time.process_time()]
            default, model = ours(train, test, by_row, **options)
            hashes.append(time.process_time())
            auto, chosen = ours(train, test, by_row, model="auto", **options)
            hashes.append(time.process_time())
            errors.append([default, auto, *rivals(train, test, model.schema, by_row)])
            seconds += np.diff([*hashes, time.process_time()]) / len(splits)
            ranked = chosen.features.scale == "rank"
            choices.add(
                "trees" if type(chosen) is not type(model) else "ranks" if ranked else "linear"
            )
        default, auto, *others = (
            "" if np.isnan(e) else e for e in np.mean(errors, axis=0).tolist()
        )
        unit = "%" if model.schema.classes else "RMSE"
        costs = ", ".join(f"{each:.0f}" for each in seconds)
        row(f"{name}, {unit}", default, auto, ", ".join(sorted(choices)), *others, costs)

"""`fedmocha simulate` with no options, on dense and on sparse rows, beside the last release."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import HashingVectorizer

from benchmarks.data import HAR_SITTING, shared
from benchmarks.release import command
from benchmarks.table import header, row
from fedmocha.preprocessing.summary import as_labels
from fedmocha.tables.fleet import read_fleet

_COLUMNS, _FILLED = 50_000, 20


def _scattered(devices, rows, classes):
    """Every column is as likely as any other, so devices have few in common."""
    random = np.random.default_rng(0)
    model = random.normal(size=(_COLUMNS, classes))
    for _ in range(devices):
        cells = np.arange(rows).repeat(_FILLED), random.integers(_COLUMNS, size=rows * _FILLED)
        x = sparse.csr_matrix((np.ones(rows * _FILLED), cells), (rows, _COLUMNS))
        yield x, (x @ model).argmax(axis=1)


def _hashed_reviews():
    hasher = HashingVectorizer(n_features=2**14, alternate_sign=False)
    for table in read_fleet(shared() / "league" / "reviews" / "train").values():
        first = table.take(slice(None, None, len(table) // 100))
        (text,) = first.text.values()
        yield hasher.transform(np.array(text)[:100]), as_labels(first.target).codes[:100]


def _written(folder, devices):
    folder.mkdir()
    for number, (x, y) in enumerate(devices):
        dump_svmlight_file(x, y, str(folder / f"d{number}.svm"), zero_based=False)
    return folder


def report():
    header("Fleet", "By", "Rounds", "Traffic, MB", "Peak memory, MB", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        fleets = {
            "HAR, sitting": [shared() / "data" / "har.npz", f"--positive={HAR_SITTING}"],
            "HAR, six classes": [shared() / "data" / "har.npz"],
            "10 × 200 sparse rows": [_written(Path(folder, "a"), _scattered(10, 200, 2))],
            "3 × 100, in 20 classes": [_written(Path(folder, "b"), _scattered(3, 100, 20))],
            "1,600 hashed reviews": [_written(Path(folder, "c"), _hashed_reviews())],
            "The reviews as text": [shared() / "league" / "reviews" / "train"],
        }
        for name, words in fleets.items():
            for release in (None, "0.1.0")[: 1 + ("text" not in name)]:
                seconds, _, peak, result = command(
                    "simulate", *words, release=release, most_seconds=90
                )
                sent = (result["bytes_up"] + result["bytes_down"]) / 1e6 if result else ""
                rounds = result["rounds"] if result else "stopped"
                row(name, release or "fedmocha", rounds, sent, peak, seconds)

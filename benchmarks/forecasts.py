"""Forecasts from origins all along the later rows of real fleets, beside two rivals.

The figure is the mean RMSE over that of repeating the last season. MSTL is fitted anew to each
device's last eight long seasons at each origin. LightGBM has fedmocha's own features, with every
device's rows in one place.
"""

import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from benchmarks.data import ROOT, shared
from benchmarks.environments import python_with
from benchmarks.processes import Processes, module, peak_megabytes
from benchmarks.table import header, row
from fedmocha.api import load_model
from fedmocha.core.job import Job
from fedmocha.models.forecasting import Forecaster, history_of
from fedmocha.preprocessing.forecasts.features import BASELINE, FLOOR, SCALE, Features
from fedmocha.preprocessing.forecasts.training import training_rows
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import read_fleet
from fedmocha.tables.pieces import joined

# The horizon, the seasons, and the steps between two origins.
FLEETS = {
    "stores": (8, (52,), 3),
    "hourly": (48, (24, 168), 48),
    "air": (24, (24, 168), 53),
    "homes": (24, (24, 168), 29),
}
_RIVALS = "statsforecast==2.1.1", "lightgbm==4.7.0", "scikit-learn"
_PEAK = (
    "import sys; from fedmocha.cli.main import main; assert not main(sys.argv[1:])\n"
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)


def _read(name, part):
    folder = shared() / "league" / name
    if (folder / part).is_dir():
        return read_fleet(folder / part)
    return read_fleet(folder / f"{part}.csv.gz", device_column="series")


def _rival(name, *arguments):
    command = module("peer.forecasters", python_with("forecasters", *_RIVALS))
    asked = pickle.dumps((name, arguments))
    answer, seconds = pickle.loads(subprocess.check_output(command, input=asked, cwd=ROOT))
    return np.array(answer), seconds


class Trial:
    """One fleet, trained. Forecasts are origins × steps, with the devices' origins end to end."""

    def __init__(self, name, latest=None, **options):
        """`latest` keeps only so many of each device's training rows."""
        self.steps, self.seasons, every = FLEETS[name]
        self.train, test = _read(name, "train"), _read(name, "test")
        if latest:
            self.train = {x: each.take(slice(-latest, None)) for x, each in self.train.items()}
        began = time.process_time()
        job = Job(forecast=self.steps, **options)
        self.model = simulate(self.train, job, World.instant()).model()
        self.seconds = time.process_time() - began
        self.series, self.origins, self.changes = {}, [], {}
        for device, table in self.train.items():
            self.series[device] = history_of(self.model, joined([table, test[device]]))
            known, season = history_of(self.model, table).values, self.seasons[0]
            last = len(self.series[device].values) - self.steps
            self.origins += [(device, at) for at in range(len(known) - 1, last, every)]
            self.changes[device] = np.nanmean(abs(known[season:] - known[:-season]))
        self.filled = {
            x: pd.Series(each.values).ffill().to_numpy() for x, each in self.series.items()
        }
        self.ahead = np.arange(1, self.steps + 1)
        self.truth = np.array([self.series[x].values[at + self.ahead] for x, at in self.origins])

    def by_device(self, figures):
        """Each one's mean."""
        owners = np.repeat([device for device, _ in self.origins], self.steps)
        return pd.Series(np.ravel(figures)).groupby(owners).mean()

    def ratio(self, forecasts):
        back = self.ahead - self.seasons[0] * np.ceil(self.ahead / self.seasons[0]).astype(int)
        repeated = np.array([self.filled[device][at + back] for device, at in self.origins])
        errors = (self.by_device((each - self.truth) ** 2) ** 0.5 for each in (forecasts, repeated))
        return f"{np.divide(*map(np.mean, errors)):.3f}"

    def ours(self):
        """The forecasts, and the ends of their 90% intervals."""
        own = {x: Forecaster(self.model, each, x) for x, each in self.series.items()}
        return np.array([own[device].at(at, 0.9) for device, at in self.origins]).swapaxes(0, 1)

    def mstl(self):
        length = 8 * self.seasons[-1]
        histories = [self.filled[device][: at + 1][-length:] for device, at in self.origins]
        return _rival("mstl", histories, self.seasons, self.steps)

    def lightgbm(self):
        outlook, number = self.model.schema.outlook, {x: i for i, x in enumerate(self.train)}
        own = {x: Features(each, outlook) for x, each in self.series.items()}
        learned = [(x, training_rows(each, str(self.steps))) for x, each in self.train.items()]
        asked = [(x, own[x].rows(np.full(self.steps, at), self.ahead)) for x, at in self.origins]

        def pooled(tables):
            return np.vstack([np.c_[t.numbers, np.full(len(t), number[x])] for x, t in tables])

        targets = np.concatenate([table.target for _, table in learned])
        found, seconds = _rival("lightgbm", pooled(learned), targets, pooled(asked))
        bases = np.vstack([table.origins for _, table in asked])
        found = bases[:, BASELINE] + bases[:, SCALE] * np.maximum(found, bases[:, FLOOR])
        return found.reshape(-1, self.steps), seconds


def _league():
    header("Fleet", "Ours", "MASE", "Held", "CPU s", "LightGBM", "CPU s", "MSTL", "CPU s")
    for name in FLEETS:
        trial = Trial(name)
        (forecasts, lower, upper), truth = trial.ours(), trial.truth
        mase = (trial.by_device(abs(forecasts - truth)) / pd.Series(trial.changes)).mean()
        held = np.where(np.isnan(truth), np.nan, (lower <= truth) & (truth <= upper))
        cells = [trial.ratio(forecasts), mase, f"{trial.by_device(held).mean():.1%}", trial.seconds]
        for theirs, seconds in (trial.lightgbm(), trial.mstl()):
            cells += [trial.ratio(theirs), seconds]
        row(name, *cells)


def _short_histories():
    header("Three weeks of `homes`", "Ratio")
    for title, options in (("Federated", {}), ("Alone", {"regularizer": "local"})):
        trial = Trial("homes", 21 * 24, **options)
        row(title, trial.ratio(trial.ours()[0]))


def _agents_peak(file):
    with Processes() as processes:
        processes.coordinator(1, "--forecast", "1h")
        agent, model = processes.agent(file, processes.invite(1))
        processes.wait_for(model.exists)
        return peak_megabytes(agent)


def _year_of_minutes():
    minutes = np.arange(365 * 1_440)
    noise = np.random.default_rng(0).normal(size=len(minutes))
    rows = pd.DataFrame({"time": pd.date_range("2025-01-01", periods=len(minutes), freq="min")})
    rows["label"] = (5 + np.sin(2 * np.pi * minutes / 1_440) + 0.3 * noise).round(3)
    with tempfile.TemporaryDirectory() as name:
        (fleet := Path(name) / "fleet").mkdir()
        rows.to_csv(fleet / "meter.csv", index=False)
        words = "simulate", fleet, "--forecast", "1h", "--out", name
        peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, *words]).split()[-1])
        model, agents_peak = load_model(name), _agents_peak(fleet / "meter.csv")
    header("A year of minutes", "Figure")
    row("Training's peak in `simulate`, MB", peak * 1024 / 1e6)
    row("An agent's peak, MB", agents_peak)
    written = rows.astype({"time": str})
    histories = {"all": rows, "all, with times as strings": written, "its last day": rows[-1_440:]}
    for title, history in histories.items():
        times = []
        for _ in range(5):
            began = time.perf_counter()
            model.forecast(history)
            times.append(time.perf_counter() - began)
        row(f"A forecast from {title}, ms", 1e3 * median(times))


def report():
    _year_of_minutes()
    _short_histories()
    _league()

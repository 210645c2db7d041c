import csv
import math
from dataclasses import replace

import numpy as np
import pytest
from distributed import LocalCluster

from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.dual.method import Dual
from fedmocha.methods.minibatch.method import Minibatch
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import NETWORKS, World
from fedmocha.studies.accuracy import split
from fedmocha.studies.baselines import tuned_baselines
from fedmocha.studies.runs import Reference, trace
from fedmocha.studies.study import Study
from fedmocha.tables.fleet import read_fleet
from support.objectives import optimum
from support.planted import fleet_of, random_fleet

JOB = Job(loss="hinge", regularizer="mean", lam=0.05, ridge=0.01, scale="none", max_rounds=40)


@pytest.fixture
def study(tmp_path, capsys):
    """Runs the command on four devices with few rows and nearly one model."""
    rng = np.random.default_rng(0)
    fleet = fleet_of(rng.normal(size=9) + 0.1 * rng.normal(size=(4, 9)), 24, "squared")
    np.savez(
        tmp_path / "fleet.npz",
        X=np.vstack([table.numbers for table in fleet.values()]),
        y=np.concatenate([table.target for table in fleet.values()]),
        task=np.repeat(range(4), [len(table) for table in fleet.values()]),
    )

    def run(name, *options):
        words = ["study", name, str(tmp_path / "fleet.npz"), "--out", str(tmp_path / "out")]
        assert main([*words, "--processes", "1", *options]) == 0
        assert (tmp_path / f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        with (tmp_path / f"out/{name}.csv").open(encoding="utf-8") as file:
            return capsys.readouterr().out, list(csv.DictReader(file))

    return run


def last(records, *keys):
    return {tuple(record[key] for key in keys): record for record in records}


def test_networks_times_every_method_on_every_network(study):
    table, records = study("networks", "--max-rounds", "16")
    ends = last(records, "network", "method")
    for method in Dual.names + Minibatch.names:
        assert table.count(f" {method} ") == 3
        each = [ends[network, method] for network in ("Wi-Fi", "LTE", "3G")]
        rounds = [float(end["seconds"]) / int(end["round"]) for end in each]
        assert rounds == pytest.approx([0.002, 0.07, 0.3], rel=0.3)
    assert float(ends["3G", "splitting"]["suboptimality"]) <= 1e-3


def test_stragglers_covers_uneven_data_and_uneven_devices(study):
    _, records = study("stragglers", "--max-rounds", "16")
    ends = last(records, "stragglers", "method")
    assert len(ends) == 10
    assert float(ends["uneven devices", "splitting"]["suboptimality"]) <= 1e-3


def test_drops_delay_the_optimum_but_only_silence_loses_it(study):
    _, records = study("drops", "--max-rounds", "80", "--ridge", "0.02")
    for (_, chance), end in last(records, "method", "drop chance").items():
        assert (float(end["suboptimality"]) > 2e-3) == (chance == "one never replies")


def test_on_skewed_data_sharing_beats_learning_alone(study):
    table, records = study("skew", "--splits", "2", "--scale", "none")
    errors = {
        model: np.array([float(r["error"]) for r in records if r["model"] == model])
        for model in ("local", "multi-task")
    }
    difference = errors["local"] - errors["multi-task"]
    assert (difference > 0).all()
    assert f"{difference.mean():+.3f} ± {abs(difference[0] - difference[1]) / 2:.3f}" in table


def test_a_dask_cluster_takes_the_cases_unchanged(study):
    options = ("accuracy", "--splits", "2", "--lam", "0.01")
    place = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    # On a cluster of one thread, joblib would run the cases here instead.
    with LocalCluster(n_workers=1, threads_per_worker=2, **place) as cluster:
        remote = study(*options, "--dask", cluster.scheduler_address, "--processes", "2")
        assert any("_measure" in str(each[0]) for each in cluster.scheduler.transition_log)
    assert remote == study(*options)


def test_splits_follow_the_papers_protocol():
    fleet = random_fleet(5, 2, "squared", rows=400)
    training, test = split(fleet, (0, 0), skewed=False)
    for name, table in fleet.items():
        assert len(training[name]) == math.ceil(0.75 * len(table)) - 1
        assert sorted([*training[name].target, *test[name].target]) == sorted(table.target)
    sizes = sorted(map(len, split(fleet, (0, 0), skewed=True)[0].values()))
    assert sizes[0] == 3
    assert sizes[-1] >= 299
    with pytest.raises(InputError, match="'d0' has too few rows"):
        split(random_fleet(2, 2, "squared", rows=1), (0, 0), skewed=False)


def test_a_silent_devices_loss_counts_towards_suboptimality():
    fleet = random_fleet(4, 3, "hinge")
    reference = Reference.solve(fleet, JOB)
    assert reference.optimum == pytest.approx(optimum(fleet, JOB), rel=2e-5)
    world, job = World(drop=lambda name, _: float(name == "d3")), replace(JOB, max_rounds=1)
    weights = simulate(fleet, job, world).model().weights[:, 0]
    value = optimum(fleet, job, np.vstack([weights, weights.mean(axis=0)]))
    curve = trace(fleet, reference, job, world)
    assert curve.suboptimality == pytest.approx([value / reference.optimum - 1], rel=1e-5)


def test_a_baseline_that_is_timed_from_a_sample_matches_its_own_run():
    fleet, world = random_fleet(3, 3, "hinge"), World(NETWORKS["3g"])
    reference = Reference.solve(fleet, JOB)
    curve = tuned_baselines(Study(fleet, JOB), reference, {"": world})["", "minibatch-sgd"][0]
    job = replace(JOB, method="minibatch-sgd", batch=2, step_size=float(curve.setting.split()[-1]))
    own = trace(fleet, reference, job, world)
    assert curve.suboptimality == pytest.approx(own.suboptimality)
    assert curve.seconds == pytest.approx(own.seconds, rel=0.01)


@pytest.mark.parametrize(("network", "factor"), [("wifi", 1), ("lte", 1), ("3g", 5)])
def test_splitting_proves_its_gap_sooner_than_mocha(shared, network, factor):
    fleet = read_fleet(shared / "data/small.mat", label=None, ignore=(), device_column=None)
    job, link = replace(JOB, ridge=None, max_rounds=None), NETWORKS[network]
    ours = simulate(fleet, job, World(link))
    limit = World(link, time_limit=factor * ours.seconds)
    assert ours.converged
    assert not simulate(fleet, replace(job, method="mocha"), limit).converged

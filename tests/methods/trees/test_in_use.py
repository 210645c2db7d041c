"""Tree models in files, commands and estimators, and trained by real processes."""

import csv
import io
import json
import re

import grpc
import numpy as np
import pytest

from fedmocha.cli.main import main
from fedmocha.coordinator.results.erasure import erase
from fedmocha.core.errors import InputError
from fedmocha.core.snapshot import Snapshot
from fedmocha.estimators import MultiTaskClassifier
from fedmocha.protos.channel import open_channel
from fedmocha.protos.v1 import status_pb2, status_pb2_grpc
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.model_file import read_model
from support import processes
from support.forests import KINDS, assert_own_values, error_of, fleet_for, table_for
from support.manual import examples
from support.outcomes import result_in
from support.processes import Fleet, wait_until
from support.wires import Forwarder


def write(folder, fleet):
    folder.mkdir()
    for name, table in fleet.items():
        cells, header = np.c_[table.numbers, table.target], ",".join([*table.names, "label"])
        np.savetxt(folder / f"{name}.csv", cells, "%.17g", ",", header=header, comments="")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_predict_export_adapt_and_erase(tmp_path, capsys, kind):
    def fedmocha(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    fleet, out = fleet_for(kind, 5), tmp_path / "out"
    fleet["d1"].numbers[:, 0] *= 1000
    files = write(tmp_path / "data", fleet)
    said = fedmocha("simulate", tmp_path / "data", "--model", "trees", "--out", out)
    assert re.match(r"Held-out .*\nFinished after .*: [\d,]+ trees\.", said) and "gap" not in said
    model = read_model(out / "model.npz")
    assert "d1" in model.scaling and "coef" not in np.load(out / "model.npz")
    with pytest.raises(InputError, match="no coefficients"):
        _ = model.coef

    export, score = json.loads(fedmocha("export", out)), examples("models.md")["predict"]
    for file in files[:2]:
        lines = list(
            csv.DictReader(io.StringIO(fedmocha("predict", out, file, "--device", file.stem)))
        )
        assert (kind == "quantity") != ("probability_1" in lines[0])
        for line, cells in zip(lines[:30], fleet[file.stem].numbers, strict=False):
            row = dict(zip(fleet["d0"].names, cells, strict=True))
            assert float(score(export, row, file.stem)) == pytest.approx(float(line["prediction"]))

    random = np.random.default_rng(9)
    [newcomer] = write(tmp_path / "new", {"new": table_for(kind, random, 100, size=3)})
    fedmocha("adapt", out, newcomer, "--out", tmp_path / "new.npz")
    error = error_of(read_model(tmp_path / "new.npz"), table_for(kind, random, 200, size=3), "new")
    assert error < (1.5 if kind == "quantity" else 0.08)

    erase(out, {"d0"})
    rest = read_model(out / "model.npz")
    assert "d0" not in rest.devices and np.array_equal(rest.weights, model.weights[1:])

    stored = read_archive(out / "model.npz", "model", 9)
    stored.arrays["leaves"]["column"] = 999
    write_archive(out / "model.npz", "model", 2, Snapshot(stored.values, stored.arrays))
    with pytest.raises(InputError, match="damaged"):
        read_model(out / "model.npz")


def test_an_estimator_with_trees_has_no_coefficients():
    table, devices = table_for("several", np.random.default_rng(0), 600), np.arange(600) % 3
    X, y = table.numbers, table.target
    estimator = MultiTaskClassifier(lam=0.1).fit(X[:300], y[:300], devices[:300])
    estimator.set_params(model="trees", lam=None).fit(X[:300], y[:300], devices[:300])
    assert estimator.score(X[300:], y[300:], devices=devices[300:]) > 0.9
    assert estimator.predict_proba(X, devices).sum(axis=1) == pytest.approx(1)
    assert not hasattr(estimator, "coef_") and estimator.omega_ is None


@pytest.mark.slow
def test_real_processes_finish_though_both_sides_are_killed_and_one_comes_late(tmp_path):
    tables = fleet_for("several", 3, rows=200)
    files = write(tmp_path / "data", tables)

    def finished(names):
        def done():
            result = result_in(fleet.state)
            scored = [each["name"] for each in result.get("devices", ()) if each["train"]]
            return result.get("converged") and sorted(scored) == names

        wait_until(done, "the forest")
        return read_model(fleet.state / "model.npz")

    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 2, "--model", "trees")
        with Forwarder(fleet, delay=0.1) as link:
            agents = [fleet.agent(file, *link.words) for file in files[:2]]
            wait_until(lambda: result_in(fleet.state).get("rounds", 0) > 3, "a checkpoint")
            link.silent = True
            assert fleet.status()["phase"] == "training"
            for process in (coordinator, agents[0]):
                process.kill()
                process.start()
            link.delay, link.silent = 0, False
            finished(["d0", "d1"])
            fleet.agent(files[2], *link.words)
            model = finished(["d0", "d1", "d2"])
            for name, table in tables.items():
                assert_own_values(model, table, name)
                own, wanted = tmp_path / name / "model.npz", model.weights_of(name)
                wait_until(
                    lambda own=own, wanted=wanted: (
                        own.exists() and np.array_equal(read_model(own).weights[0], wanted)
                    )
                )
        assert error_of(model, table_for("several", np.random.default_rng(9), 300), "d2") < 0.06
        with (
            open_channel(fleet.operator) as channel,
            pytest.raises(grpc.RpcError, match="no coeff"),
        ):
            status_pb2_grpc.StatusStub(channel).GetModel(status_pb2.GetModelRequest(name="d0"))


def test_run_trains_trees_over_grpc(tmp_path):
    write(tmp_path / "data", fleet_for("two", 3))
    words = ("--model", "trees", "--test-fraction", 0.25)
    done = processes.fedmocha("run", tmp_path / "data", *words, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert result_in(tmp_path / "out")["test_error"] < 0.15

"""State folders that a release recorded: they open whole in today's code, and training goes on."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import load_model
from fedmocha.api.device import Device
from fedmocha.cli.main import main
from fedmocha.coordinator.access.registry import REGISTRY_FILE, Refusal, Registry
from fedmocha.protocol.messages import FitResult, Hello
from fedmocha.storage.journal import Journal
from fedmocha.storage.model_file import read_model
from fixtures.fleets import NAMES
from fixtures.record import PLACEHOLDER
from fixtures.resumed import (
    RELEASES,
    Resumed,
    append_later_rows,
    keywords_for,
    label_of,
    open_coordinator,
    open_device,
    recorded,
    stored,
    unpack,
)
from support.outcomes import result_in
from support.processes import Fleet

ARCHIVES = recorded("fleets/*.zip")
NOT_PRIVATE = [each for each in ARCHIVES if not each.name.startswith("private")]


def each_of(archives):
    return pytest.mark.parametrize("archive", archives, ids=label_of)


def at(*moments):
    return each_of([each for each in NOT_PRIVATE if each.name.split(".")[1] in moments])


@pytest.fixture
def folder(archive, tmp_path):
    return unpack(archive, tmp_path / "fleet")


@pytest.fixture
def end(archive, tmp_path):
    """The coordinator's folder of the same fleet, as the release itself finished it."""
    finished = archive.with_name(archive.name.split(".")[0] + ".finished.zip")
    return unpack(finished, tmp_path / "end") / "coordinator"


def assert_holds(found, recorded_value, where=""):
    """All that was recorded is there. Later releases may add keys."""
    if isinstance(recorded_value, dict):
        for key, value in recorded_value.items():
            assert_holds(found[key], value, f"{where}/{key}")
    elif isinstance(recorded_value, list):
        assert len(found) == len(recorded_value), where
        for one, value in zip(found, recorded_value, strict=True):
            assert_holds(one, value, where)
    elif isinstance(recorded_value, float):
        assert found == pytest.approx(recorded_value, rel=1e-9), where
    else:
        assert found == recorded_value, where


@each_of(ARCHIVES)
def test_a_fleet_opens_whole(folder):
    state, coordinator = folder / "coordinator", open_coordinator(folder)
    result, found = result_in(state), json.loads(json.dumps(coordinator.result()))
    if result["job"].get("epsilon"):
        result["job"]["huber_delta"] = None  # Release 0.2.0 gave one that it did not train with.
    progress = ("converged", "phase", "activity", "rounds", "primal", "dual", "gap", "agreements")
    for key in (*progress, "job", "classes", "tuning", "test_error", "train_error", "privacy"):
        assert_holds(found.get(key), result.get(key), key)
    assert_holds(coordinator.history.to_json(), json.loads((state / "history.json").read_text()))
    if (state / "model.npz").exists():
        np.testing.assert_equal(
            coordinator.model().weights, read_model(state / "model.npz").weights
        )
    for name in NAMES:
        if (folder / name / "model.npz").exists():
            own = read_model(folder / name / "model.npz")
            assert own.devices == (name,)
            np.testing.assert_equal(open_device(folder, name).model.weights, own.weights)


@each_of(NOT_PRIVATE)
def test_devices_know_their_rows_again(folder):
    """Rows that seemed to have changed would start their part of the training afresh."""
    fleet = Resumed(folder)
    fleet.deliver()
    for device in stored(folder / "coordinator" / "state.npz")[0]["devices"]:
        assert fleet.sent(Hello, device["name"])[-1].data_version == device["data_version"]


@at("tuning", "training")
def test_a_fleet_goes_on_from_where_it_was(folder, end):
    before, finished, fleet = result_in(folder / "coordinator"), result_in(end), Resumed(folder)
    result = fleet.run().result()
    # A device that had lost its dual variables would have to resynchronise. Under trees it keeps
    # nothing, and is sent the forest again.
    if before["job"]["model"] != "trees":
        assert not any(reply.resync for reply in fleet.sent(FitResult))
    assert result["converged"] and result["rounds"] > before["rounds"]
    for key in ("loss", "method", "model", "test_fraction"):
        assert result["job"][key] == finished["job"][key]
    if before["activity"] == "training":
        assert_holds(result["tuning"], finished["tuning"])
        assert_holds(result["job"], finished["job"])
        if finished["primal"] is None:
            # Trees have no objective to compare. New ones are added to those that were recorded.
            grown = read_model(folder / "coordinator" / "model.npz").leaves
            leaves = fleet.coordinator.model().leaves
            assert len(leaves) > len(grown) and leaves[: len(grown)].tolist() == grown.tolist()
        else:
            assert result["primal"] == pytest.approx(finished["primal"], rel=result["job"]["tol"])


@at("finished")
def test_a_finished_fleet_stays_so_until_rows_arrive(folder):
    before, fleet = result_in(folder / "coordinator"), Resumed(folder)
    coordinator = fleet.run()
    assert coordinator.converged and coordinator.round == before["rounds"]
    model = read_model(folder / "coordinator" / "model.npz")
    np.testing.assert_equal(coordinator.model().weights, model.weights)

    append_later_rows(folder)
    fleet.restart_devices()
    result = fleet.run().result()
    assert result["converged"] and result["rounds"] > before["rounds"]
    for device in result["devices"]:
        rows = pd.read_csv(folder / "later" / f"{device['name']}.csv")
        assert device["rows"] + device["test_rows"] == len(rows)


@at("agreeing-anew")
def test_the_incumbent_serves_until_the_new_agreement_ends(folder):
    champion, fleet = read_model(folder / "coordinator" / "model.npz"), Resumed(folder)
    assert "incumbent" in stored(folder / "coordinator" / "state.npz")[0]
    coordinator = fleet.rounds(2)
    assert coordinator.activity == "tuning"
    np.testing.assert_equal(coordinator.model().weights, champion.weights)
    assert fleet.run().converged and coordinator.result()["agreements"] == 1
    assert "fallback" not in coordinator.snapshot().values
    for name in NAMES:
        own = coordinator.model().weights_of(name)
        assert fleet.agents[name].model.weights_of(name) == pytest.approx(own, abs=1e-5)


@each_of(recorded("fleets/*added*.finished.zip"))
def test_added_rows_are_all_there(folder):
    rows = pd.read_csv(folder / "data" / "d0.csv")
    with closing(Journal(folder / "d0")) as journal:
        batches = journal.batches()
    assert len(batches) == 2
    numbers = [each.numbers.toarray() if each.sparse else each.numbers for each in batches]
    cells = rows.drop(columns="label").select_dtypes("number")
    np.testing.assert_allclose(np.vstack(numbers), cells, rtol=1e-6)
    assert batches[0].names in (None, tuple(cells.columns))
    for name in rows.columns.difference(cells.columns):
        columns = [each.target if name == "label" else each.text[name] for each in batches]
        if rows[name].dtype.kind == "f":
            assert np.concatenate(columns) == pytest.approx(rows[name])
        else:
            words = [each.levels[code] for each in columns for code in each.codes]
            assert words == rows[name].tolist()


@each_of(recorded("fleets/classes.training.zip", "fleets/private-added.mid-batch.zip"))
def test_a_real_coordinator_and_its_devices_finish(folder):
    before = result_in(folder / "coordinator")
    with Fleet(folder, insecure=True) as fleet:
        # Options that are not given keep their stored values.
        fleet.coordinator("--devices", len(NAMES)).says("resuming")
        link = {"insecure": True, "coordinator": fleet.address}
        with (
            Device(folder / "d0", **link, **keywords_for(folder, "d0")) as first,
            Device(folder / "d1", **link, **keywords_for(folder, "d1")),
        ):
            assert fleet.wait_for(lambda status: status["converged"])["round"] > before["rounds"]
            first.wait_for_model(60)
    rows = pd.read_csv(folder / "data" / "d0.csv")
    predicted = load_model(folder / "d0").predict(rows.drop(columns="label"), "d0")
    assert np.mean(predicted == rows.label) > 0.6


@each_of(recorded("fleets/trees.*.zip", "fleets/private.second-batch.zip", "models/minibatch"))
def test_recorded_results_make_a_report(archive, tmp_path):
    results = archive if archive.is_dir() else unpack(archive, tmp_path / "fleet") / "coordinator"
    assert main(["report", str(results), "--out", str(tmp_path / "report.html")]) == 0
    assert "d1" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_registry_knows_who_may_come_in(release, tmp_path):
    shutil.copyfile(release / "access" / REGISTRY_FILE, tmp_path / REGISTRY_FILE)
    with closing(sqlite3.connect(tmp_path / REGISTRY_FILE)) as database:
        assert database.execute("PRAGMA user_version").fetchone()[0] >= 2
    with closing(Registry(tmp_path)) as registry:
        assert registry.revoked() == {"retired"} and registry.open_invites() == 0
        assert registry.knows_device("enrolled", PLACEHOLDER)
        registry.revoke("enrolled")
        with pytest.raises(Refusal, match="revoked"):
            registry.knows_device("enrolled", PLACEHOLDER)


def test_the_recordings_hold_no_key_and_no_path():
    files = [(path.name, path.read_bytes()) for path in recorded("**/*.*") if path.is_file()]
    for archive in ARCHIVES:
        with zipfile.ZipFile(archive) as packed:
            files += [(name, packed.read(name)) for name in packed.namelist()]
    assert ARCHIVES
    for name, content in files:
        assert name.endswith((".zip", ".npz", ".json", ".csv", ".db", "device.name"))
        assert not any(sign in content for sign in (b"PRIVATE KEY", b"/tmp/", b"/home/")), name

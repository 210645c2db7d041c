"""A folder holds one run, and nothing of a device that was said to be erased."""

import json
import shutil
import signal

import numpy as np
import pytest

from fedmocha.cli.main import main
from fedmocha.coordinator.results.erasure import erase
from fedmocha.protos.invite import OPERATOR_FILE
from fedmocha.storage.folder import holding
from fedmocha.storage.model_file import read_model
from support.outcomes import ENDLESS, JOB, assert_refused, models_in, result_in, settle
from support.processes import Fleet, fedmocha, wait_until, write_devices

ENDLESS_TUNING = ("--method", "mocha", "--kernel", "rbf", "--folds", 20, "--max-rounds", 10**9)


def command(*words):
    return main([str(word) for word in words])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def numbers_in(folder):
    """Of every archive, draft or not, in single precision."""
    arrays = [np.empty(0)]
    for path in folder.rglob("*.npz*"):
        with np.load(path) as archive:
            arrays += [array.ravel() for array in archive.values() if array.dtype.kind == "f"]
    return set(np.concatenate(arrays).astype(np.float32).tolist())


def traces(folder, name):
    """The device's weights, in both units."""
    model = read_model(folder / "model.npz")
    own = np.r_[model.weights_of(name).ravel(), models_in(folder)[name]]
    return set(own.astype(np.float32).tolist())


def assert_erased(folder, name, own):
    assert not own & numbers_in(folder)
    assert not list(folder.rglob("*.html"))
    for path in folder.rglob("model.npz"):
        model = read_model(path)
        assert name not in model.devices + model.relationships.names
        assert model.relationships.dense().shape == (len(model.devices),) * 2
    for path in folder.rglob("result.json"):
        for device in json.loads(path.read_text())["devices"]:
            assert device["name"] != name or not (device["train"] or device["rows"])


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Three devices that have trained, with a report. Everything has stopped."""
    with Fleet(tmp_path_factory.mktemp("recording")) as fleet:
        files = write_devices(fleet.folder / "data", 3)
        fleet.coordinator("--devices", 3, *JOB)
        for file in files:
            fleet.agent(file)
        settle(fleet, files)
        assert command("stop", "--agents", "--state", fleet.state) == 0
        for process in fleet.processes:
            process.wait()
    assert command("report", fleet.state) == 0
    return fleet.folder


@pytest.fixture
def fleet(recording, tmp_path):
    ignore = shutil.ignore_patterns("*.log")
    with Fleet(shutil.copytree(recording, tmp_path / "fleet", ignore=ignore)) as fleet:
        yield fleet


def test_leaving_out_reaches_reports_exports_and_drafts_down_to_the_last_device(fleet):
    state = fleet.state
    own = {name: traces(state, name) for name in ("d0", "d1", "d2")}
    coordinator = fleet.coordinator("--devices", 3, *JOB)
    assert command("report", state, "--out", state / "monday.html") == 0
    assert command("export", state, "--out", state / "all.json") == 0
    assert command("export", state, "--device", "d0", "--out", state / "d0.json") == 0
    shutil.copy(state / "all.json", state / ".app.json.draft")
    (state / "notes.txt").write_text("d1 is leaving")

    assert command("leave-out", "d1", "--state", state) == 0
    assert_erased(state, "d1", own["d1"])
    assert sorted(models_in(state)) == ["d0", "d2"]
    assert not (state / "all.json").exists() and not (state / ".app.json.draft").exists()
    assert (state / "d0.json").exists() and (state / "notes.txt").exists()

    assert command("report", state) == 0
    coordinator.kill()
    fleet.coordinator("--devices", 3, *JOB)
    assert command("leave-out", "d1", "--state", state) == 0
    assert (state / "report.html").exists()

    for name in ("d0", "d2"):
        assert command("leave-out", name, "--state", state) == 0
        assert_erased(state, name, own[name])
    assert not (state / "model.npz").exists()


@pytest.mark.parametrize("checkpoint", ["kept", "deleted"])
def test_revoking_erases_with_the_coordinator_stopped(fleet, capsys, checkpoint):
    state, before, own = fleet.state, models_in(fleet.state), traces(fleet.state, "d1")
    if checkpoint == "deleted":
        (state / "state.npz").unlink()
    assert command("revoke", "d1", "--state", state) == 0
    assert "erased" in capsys.readouterr().out
    assert_erased(state, "d1", own)
    for name in ("d0", "d2"):
        np.testing.assert_allclose(models_in(state)[name], before[name], atol=0.02)
    if checkpoint == "kept":
        files, rounds = sorted(fleet.folder.glob("data/d[02].csv")), result_in(state)["rounds"]
        fleet.coordinator("--devices", 3, *JOB)
        for file in files:
            fleet.agent(file)
        settle(fleet, files, after=rounds)


def test_revoking_does_not_say_erased_of_a_checkpoint_that_it_cannot_read(fleet, capsys):
    (fleet.state / "state.npz").write_bytes(b"damaged")
    assert command("revoke", "d1", "--state", fleet.state) == 1
    assert "is revoked, but its vectors are not erased" in capsys.readouterr().err


def test_retraining_keeps_the_last_results_apart_until_it_has_finished(fleet):
    state, earlier = fleet.state, fleet.state / "earlier-run"
    before, own = models_in(state), traces(state, "d1")
    words = ("--devices", 2, *JOB, "--lam", 0.2, "--retrain")
    coordinator = fleet.coordinator(*words)
    wait_until(lambda: (earlier / "result.json").exists() and result_in(state))
    assert result_in(state)["phase"] == "waiting" and result_in(earlier)["converged"]
    assert not (state / "model.npz").exists() and not (state / "report.html").exists()

    coordinator.kill()
    fleet.coordinator(*words)
    assert command("leave-out", "d1", "--state", state) == 0
    assert_erased(state, "d1", own)
    np.testing.assert_equal(models_in(earlier), {name: before[name] for name in ("d0", "d2")})
    assert command("report", earlier) == 0

    files = [fleet.folder / "data" / f"{name}.csv" for name in ("d0", "d2")]
    for file in files:
        fleet.agent(file)
    settle(fleet, files)
    wait_until(lambda: not earlier.exists())


@pytest.mark.parametrize("regularizer", ["covariance", "graphical", "local"])
def test_the_others_keep_their_relationships(tmp_path, regularizer):
    words = ("--lam", 0.01, "--regularizer", regularizer, "--max-rounds", 12)
    command("simulate", write_devices(tmp_path / "data", 5)[0].parent, "--out", tmp_path, *words)
    before = read_model(tmp_path / "model.npz").relationships
    erase(tmp_path, {"d1", "d3"})
    after = read_model(tmp_path / "model.npz").relationships
    assert after.names == ("d0", "d2", "d4")
    np.testing.assert_allclose(after.dense(), before.block([0, 2, 4]))


def test_what_was_put_right_on_a_device_goes_with_it(tmp_path):
    odd = write_devices(tmp_path / "data", 6)[1]
    cells = np.loadtxt(odd, delimiter=",", skiprows=1) * [1e4, 1, 1, 1, 1]
    np.savetxt(odd, cells, "%.6g", ",", header="f0,f1,f2,f3,label", comments="")
    assert command("simulate", odd.parent, "--out", tmp_path, "--lam", 0.1) == 0
    assert "d1" in read_model(tmp_path / "model.npz").scaling and result_in(tmp_path)["notes"]
    erase(tmp_path, {"d1"})
    assert not read_model(tmp_path / "model.npz").scaling
    assert "other units" not in (tmp_path / "result.json").read_text()


@pytest.fixture
def out(recording, tmp_path):
    """An earlier run's results."""
    assert command("simulate", recording / "data", "--out", tmp_path / "out", "--lam", 0.1) == 0
    assert command("report", tmp_path / "out") == 0
    return tmp_path / "out"


@pytest.mark.parametrize("trainer", ["simulate", "run"])
def test_ctrl_c_in_tuning_leaves_the_earlier_run_as_it_was(out, tmp_path, trainer):
    before = contents(out)
    with Fleet(tmp_path) as fleet:
        process = fleet.start(trainer, "demo", "--out", out, *ENDLESS_TUNING)
        process.says("tuning: round")
        process.signal(signal.SIGINT)
        assert process.wait() == 1 and "before there was a model" in process.log
    assert contents(out) == before


def test_only_a_run_that_has_a_model_replaces_the_earlier_one(out):
    before = contents(out)
    assert command("simulate", "demo", "--out", out, "--positive", "flying") == 2
    assert contents(out) == before
    assert command("simulate", "demo", "--out", out, "--lam", 0.1) == 0
    assert sorted(path.name for path in out.glob("[!.]*")) == sorted(
        before.keys() - {"report.html"}
    )
    assert set(models_in(out)) == {device["name"] for device in result_in(out)["devices"]}


def test_a_run_erases_from_the_earlier_results_too_and_keeps_them_if_cut_short(out, tmp_path):
    before, own = models_in(out), traces(out, "d1")
    write_devices(tmp_path / "data", 3, rows=400)
    with Fleet(tmp_path) as fleet:
        fleet.state = out
        words = ("--out", out, "--processes", 1, *ENDLESS, "--max-rounds", 10**9)
        run = fleet.start("run", tmp_path / "data", *words)
        wait_until((out / OPERATOR_FILE).exists)
        fleet.wait_for(lambda status: status["round"] > 2)
        assert_refused(fedmocha("revoke", "d1", "--state", out), 2, "leave-out")
        assert command("leave-out", "d1", "--state", out) == 0
        assert_erased(out, "d1", own)
        run.signal(signal.SIGINT)
        assert run.wait() == 3
    assert sorted(models_in(out)) == ["d0", "d2"] and not result_in(out)["converged"]
    np.testing.assert_equal(models_in(out / "earlier-run"), {n: before[n] for n in ("d0", "d2")})


@pytest.mark.parametrize("owner", ["coordinator", "d0"])
def test_no_out_replaces_a_state_folders_files(fleet, out, capsys, monkeypatch, owner):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{fleet.folder}/no-engine")
    state, data = fleet.folder / owner, fleet.folder / "data"
    (fleet.folder / "link").symlink_to(state)
    before = contents(state)
    for words in [
        ("simulate", data, "--out", state),
        ("simulate", data, "--out", fleet.folder / "link" / "new" / ".."),
        ("run", data, "--out", state),
        ("demo", "--out", state),
        ("fleet", "wait", "--out", state),
        ("adapt", out, "--out", state),
        ("adapt", out, "--out", state / "state.npz"),
        *(("export", out, "--out", state / name) for name in before if "report" not in name),
    ]:
        assert command(*words) == 2
        assert "the state folder of" in capsys.readouterr().err, words
    assert contents(state) == before


def test_no_out_mixes_into_another_runs_results(recording, out, capsys):
    before = contents(out)
    assert command("adapt", recording / "coordinator", "--out", out) == 2
    assert command("export", out, "--out", out / "result.json") == 2
    with holding(out):
        assert command("simulate", "demo", "--out", out) == 1
    assert "another fedmocha process" in capsys.readouterr().err
    assert contents(out) == before


@pytest.mark.parametrize("trainer", ["simulate", "run", "study accuracy"])
def test_the_data_folder_is_no_place_for_results(tmp_path, capsys, monkeypatch, trainer):
    files = write_devices(tmp_path, 2)
    monkeypatch.chdir(tmp_path)
    assert command(*trainer.split(), tmp_path, "--out", ".") == 2
    assert "as a device" in capsys.readouterr().err
    assert sorted(tmp_path.iterdir()) == files
    assert command("simulate", tmp_path, "--out", "out", "--lam", 0.1) == 0

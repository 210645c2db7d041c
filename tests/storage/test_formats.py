"""State folders that were recorded in each format version before the release 0.2.0."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fedmocha.coordinator.access.invites import registry_in
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.core.job import Job
from fedmocha.device_agent.link.state import saved_state
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import FitResult
from fedmocha.storage.archive import read_archive
from fedmocha.storage.model_file import read_model
from fedmocha.tables.device import read_table
from support.outcomes import PROBLEM, result_in, settle, wait_for_own_model
from support.processes import Fleet, fedmocha, wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDINGS = sorted(FIXTURES.glob("version-*"))
# What the `version-*` and the `stages-1` fleets were started with.
OPTIONS = ("--devices", 2, *PROBLEM, "--max-passes", 0.5)
STAGES_OPTIONS = ("--devices", 3, "--test-fraction", 0.25, "--folds", 2, "--tol", 1e-5)


@pytest.fixture(params=RECORDINGS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "fleet")


def test_a_recording_opens_whole(folder):
    state, result = folder / "coordinator", result_in(folder / "coordinator")
    saved = read_archive(state / "state.npz", "coordinator state", 2)
    coordinator = Coordinator(METHODS, Job.from_json(saved.values["job"]), 2, Timing(), 1, saved)
    for key in ("rounds", "primal", "dual", "tuning"):
        assert coordinator.result()[key] == result[key]
    np.testing.assert_equal(coordinator.model().weights, read_model(state / "model.npz").weights)
    with registry_in(state) as registry:
        assert list(registry.revoked()) == ["retired"] and registry.open_invites() == 0

    agents, sends = {}, []
    for file in sorted((folder / "data").iterdir()):
        name, table = file.stem, read_table(file, label=None, ignore=())
        assert read_model(folder / name / "model.npz").devices == (name,)
        agents[name] = ordinary_agent(name, table, 1, saved=saved_state(folder / name))
        sends += coordinator.receive(name, agents[name].hello(), 0.0)
    sends += coordinator.tick(0.0)
    answers = [
        each for name, sent in pairs(sends) for each in agents[name].receive(sent, ClockMeter())
    ]
    # A device that had lost its dual variables would have to resynchronise.
    assert [each.resync for each in answers if isinstance(each, FitResult)] == [False, False]


def test_a_recording_resumes_to_the_optimum(folder):
    files, before = sorted((folder / "data").iterdir()), result_in(folder / "coordinator")
    with Fleet(folder) as fleet:
        fleet.coordinator(*[word for word in OPTIONS if word not in ("--loss", "hinge")]).says(
            "resuming"
        )
        for file in files:
            fleet.agent(file)
        result = settle(fleet, files, after=before["rounds"])
        for file in files:
            wait_for_own_model(fleet, file.stem)
    assert result["job"]["lam"] == before["job"]["lam"]


@pytest.mark.parametrize("moment", ["tuning", "training", "finished"])
def test_a_released_fleet_resumes_with_the_defaults_that_it_had(tmp_path, moment):
    recording = FIXTURES / "stages-1"
    folder = shutil.copytree(recording / moment, tmp_path / "fleet")
    end, files = result_in(recording / "finished/coordinator"), sorted(recording.glob("data/*"))
    with Fleet(folder) as fleet:
        # Options that are not given keep their stored values.
        fleet.coordinator(*STAGES_OPTIONS[: 2 if moment == "training" else None]).says("resuming")
        for file in files:
            fleet.agent(file)
        fleet.wait_for(lambda status: status["converged"] and status["connected_devices"] == 3)
        assert fedmocha("stop", "--state", fleet.state).returncode == 0
    result = wait_until(lambda: result_in(fleet.state))
    assert (result["job"]["loss"], result["job"]["split"]) == ("hinge", "random")
    assert result["job"]["test_fraction"] == 0.25
    if moment != "tuning":
        assert result["test_error"] == end["test_error"] and result["tuning"] == end["tuning"]
        assert result["primal"] == pytest.approx(end["primal"], rel=2e-5)
    if moment == "finished":
        assert result["rounds"] == end["rounds"]
        scored = fedmocha("predict", fleet.state, files[0], "--device", "d0").stdout
        assert scored == (folder / "d0-predictions.csv").read_text()
        assert (
            fedmocha(
                "report", recording / "finished/coordinator", "--out", tmp_path / "r.html"
            ).returncode
            == 0
        )


def test_a_recording_holds_nothing_private(folder):
    for path in folder.glob("*/*"):
        assert path.suffix in (".npz", ".json", ".csv", ".db")
        assert not any(sign in path.read_bytes() for sign in (b"PRIVATE KEY", b"/tmp/", b"/home/"))

"""Updates, columns and sizes that are turned away, and the reason that is given."""

import numpy as np
import pytest

from fedmocha.core import limits
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.protocol.messages import FitResult
from fedmocha.storage.folder import new_secret
from fedmocha.tables.device import read_table
from support.outcomes import JOB, assert_refused, models_in, settle
from support.processes import Fleet, fedmocha, write_devices
from support.streams import HandDevice


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with Fleet(folder) as fleet:
        fleet.files = write_devices(folder / "data", 2)
        fleet.coordinator("--devices", 1, *JOB)
        fleet.first = fleet.agent(fleet.files[0])
        settle(fleet, fleet.files[:1])
        yield fleet


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("nan", lambda v: v * np.nan, "NaN or infinity"),
        ("infinite", lambda v: v + np.inf, "NaN or infinity"),
        ("short", lambda v: v.ravel()[1:], "4 values, not 5"),
        ("absurd", lambda v: v * 1e12, "implausibly large"),
    ],
)
def test_a_bad_update_is_rejected_with_its_reason_in_status(trained, name, spoil, reason):
    agent = ordinary_agent(name, read_table(trained.files[1], label=None, ignore=()), 1)
    with HandDevice(trained.invite(), name, new_secret()) as device:
        messages = [agent.hello()]
        while not (messages and isinstance(messages[0], FitResult)):
            for message in messages:
                device.send(message)
            messages = agent.receive(device.receive(), ClockMeter())
        messages[0].payload.delta_v = spoil(messages[0].payload.delta_v)
        device.send(messages[0])
        status = trained.wait_for(lambda status: status["devices"][name]["last_error"])
    assert reason in status["devices"][name]["last_error"]
    assert not status["devices"][name]["last_round"] and name not in models_in(trained.state)
    assert fedmocha("leave-out", name, "--state", trained.state).returncode == 0
    settle(trained, trained.files[:1], after=status["round"])


def test_a_newcomer_with_other_columns_is_told_which(trained, tmp_path):
    odd = tmp_path / "odd.csv"
    odd.write_text(trained.files[1].read_text().replace("f1,f2,f3", "other,x,y"))
    agent = trained.agent(odd)
    assert agent.wait() == 2
    for line in (agent.log.splitlines()[-1], trained.status()["devices"]["odd"]["last_error"]):
        assert "f3" in line and "other" in line
    settle(trained, trained.files[:1])


def test_a_second_agent_gets_neither_the_folder_nor_the_name(trained, tmp_path):
    same_folder = trained.agent(trained.files[0])
    same_name = trained.agent(trained.files[0], state=tmp_path)
    assert same_folder.wait() == 1 and "another fedmocha process" in same_folder.log
    assert same_name.wait() == 2 and "--name" in same_name.log
    assert trained.first.running and "lost" not in trained.first.log


def labelled(values):
    return "x,label\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values))


@pytest.mark.parametrize(
    ("limit", "name", "text", "words"),
    [
        (limits.MAX_FEATURES, "a.svm", f"1 {limits.MAX_FEATURES + 1}:1\n0 1:1\n", ()),
        (limits.MAX_CLASSES, "a.csv", labelled([f"c{i}" for i in range(1001)] * 5), ()),
        (limits.MAX_TEXT_LENGTH, "a.csv", "x" * 1000 + labelled([0, 1]), ()),
        (limits.MAX_NAME_LENGTH, "a" * 129 + ".csv", labelled([0, 1]), ()),
        (limits.MAX_COMPONENTS, "a.csv", "", ("--components", limits.MAX_COMPONENTS + 1)),
        (limits.MAX_FOLDS, "a.csv", "", ("--folds", limits.MAX_FOLDS + 1)),
    ],
    ids=["features", "classes", "text", "name", "components", "folds"],
)
def test_data_or_a_job_past_a_limit_is_told_the_limit(tmp_path, limit, name, text, words):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_text(text)
    done = fedmocha("simulate", tmp_path / "data", "--out", tmp_path / "out", *words)
    done.stderr = done.stderr.replace(",", "")
    assert_refused(done, 2, str(limit))


def test_a_fleet_past_the_limit_is_refused_before_anything_is_written(tmp_path):
    done = fedmocha("coordinator", "--state", tmp_path, "--devices", limits.MAX_DEVICES + 1)
    assert_refused(done, 2, f"{limits.MAX_DEVICES:,}")
    assert not list(tmp_path.iterdir())

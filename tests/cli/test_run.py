"""`run` and `demo`: a whole fleet from one command."""

import json
import re
import signal
import socket
from contextlib import suppress
from dataclasses import replace

import cvxpy as cp
import numpy as np
import psutil
import pytest

from fedmocha.cli.main import main
from fedmocha.protos.invite import OPERATOR_FILE
from fedmocha.storage.folder import new_secret
from support.processes import Fleet, fedmocha, wait_until, write_devices
from support.streams import HandDevice

JOB = ("--regularizer", "mean", "--lam", 0.05, "--ridge", 0.01, "--scale", "none")
HINGE = (*JOB, "--loss", "hinge")
ENDLESS = (*JOB, "--tol", 1e-15, "--max-passes", 0.001, "--method", "mocha", "--max-rounds", 10**9)


def objective(files, weights):
    loss = 0
    for t, file in enumerate(files):
        rows = np.loadtxt(file, delimiter=",", skiprows=1)
        x, y = np.c_[rows[:, :-1], np.ones(len(rows))], 2 * rows[:, -1] - 1
        loss += cp.sum(cp.pos(1 - cp.multiply(y, x @ weights[t]))) / len(rows)
    centring = np.eye(len(files)) - 1 / len(files)
    return loss + 0.05 * cp.sum_squares(centring @ weights) + 0.01 * cp.sum_squares(weights)


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_run_reaches_the_optimum_even_with_tiny_devices(tmp_path):
    files = write_devices(tmp_path / "data", 5, rows=8)
    out = tmp_path / "out"
    done = fedmocha("run", tmp_path / "data", "--out", out, "--processes", 2, *HINGE)
    assert done.returncode == 0, done.stderr

    optimum = cp.Problem(cp.Minimize(objective(files, cp.Variable((5, 5))))).solve()
    with np.load(out / "model.npz") as model:
        assert list(model["devices"]) == [file.stem for file in files]
        reached = objective(files, np.c_[model["coef"], model["intercept"]]).value
    result = json.loads((out / "result.json").read_text())
    assert result["dual"] <= optimum + 1e-7
    assert reached == pytest.approx(optimum, rel=1e-3)
    assert result["bytes_up"] > 0 and result["bytes_down"] > 0
    assert not (out / OPERATOR_FILE).exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 3), (signal.SIGKILL, -9)])
def test_run_is_closed_to_strangers_and_leaves_no_child(tmp_path, number, status):
    write_devices(tmp_path / "data", 3, rows=400)
    with Fleet(tmp_path) as fleet:
        run = fleet.start(
            "run", tmp_path / "data", "--out", fleet.state, "--processes", 1, *ENDLESS
        )
        wait_until((fleet.state / OPERATOR_FILE).exists)
        fleet.wait_for(lambda s: s["round"] > 2)
        with HandDevice(replace(fleet.operator, secret=""), "stranger", new_secret()) as stranger:
            assert not stranger.admitted
        children = psutil.Process(run.pid).children(recursive=True)
        run.signal(number)
        assert run.wait() == status
        assert children
        wait_until(lambda: all(map(gone, children)), "the workers to end")
    if number == signal.SIGINT:
        assert not json.loads((fleet.state / "result.json").read_text())["converged"]
        assert (fleet.state / "model.npz").exists()


def test_run_listens_where_it_is_told(tmp_path):
    write_devices(tmp_path / "data", 1, rows=400)
    with Fleet(tmp_path) as fleet:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            words = ("run", tmp_path / "data", "--out", fleet.state, "--listen", address, *ENDLESS)
            done = fedmocha(*words)
        assert done.returncode == 1 and f"cannot listen on {address}" in done.stderr
        fleet.start(*words)
        wait_until((fleet.state / OPERATOR_FILE).exists)
        assert fleet.address == address
        fleet.wait_for(lambda status: status["round"])


def test_a_device_that_does_not_fit_ends_the_run(tmp_path):
    odd = write_devices(tmp_path / "data", 3)[2]
    odd.write_text(odd.read_text().replace("f1,f2,f3", "other,x,y"))
    done = fedmocha("run", tmp_path / "data", "--out", tmp_path / "out", "--processes", 1, *JOB)
    assert done.returncode == 2
    assert "other" in done.stderr.splitlines()[-1]


def test_a_job_that_names_an_unknown_device_ends_the_run(tmp_path):
    write_devices(tmp_path / "data", 2)
    (tmp_path / "groups.csv").write_text("device,group\nd0,a\nd1,a\nghost,b\n")
    words = ("--processes", 1, "--groups", tmp_path / "groups.csv", *JOB)
    done = fedmocha("run", tmp_path / "data", "--out", tmp_path / "out", *words)
    assert done.returncode == 2
    assert "ghost" in done.stderr.splitlines()[-1]


def test_the_mini_batch_methods_stay_in_the_simulator(tmp_path):
    done = fedmocha("run", "demo", "--out", tmp_path, "--method", "minibatch-sgd")
    assert done.returncode == 2 and "simulate" in done.stderr


def test_the_demo_shows_the_three_kinds_of_model_side_by_side():
    done = fedmocha("demo")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout.lower() for word in ("local", "global", "multi-task"))


@pytest.mark.slow
def test_two_thousand_devices_fit_in_two_processes(tmp_path):
    write_devices(tmp_path / "data", 2000, rows=20)
    words = ("--out", tmp_path / "out", "--processes", 2, "--lam", 0.01)
    assert fedmocha("run", tmp_path / "data", *words).returncode == 0
    assert np.load(tmp_path / "out" / "model.npz")["coef"].shape == (2000, 4)


def test_help_opens_with_the_common_options_and_ends_with_the_papers(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    text = capsys.readouterr().out
    assert text.startswith("usage: fedmocha run --out DIR DATA [OPTIONS]\n")
    flags = re.findall(r"^  (--[a-z0-9-]+)", text, re.MULTILINE)
    assert {"--label", "--out", "--model", "--forecast", "--compare", "--epsilon"} <= {*flags[:12]}
    assert "--sigma-prime" in text.partition("the paper's methods")[2]

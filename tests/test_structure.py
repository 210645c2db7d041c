"""The optimiser stands alone, each state has one writer, and a device has one way out."""

import ast
import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.member import Member, Scorecard
from fedmocha.core.job import Job
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.estimators import MultiTaskRegressor
from fedmocha.methods.dual import search
from fedmocha.methods.registry import METHODS
from fedmocha.optimize import Optimizer, Penalty, Updates
from fedmocha.protocol.messages import EvaluateRequest, EvaluateResult, Hello
from fedmocha.protocol.outline import Welcome
from support.planted import random_fleet
from support.processes import fedmocha
from support.tabletop import TIMING, Tabletop

ROOT = Path(__file__).parents[1]
SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8"))
    for pattern in ("src/**/*.py", "*/src/**/*.py")
    for path in ROOT.glob(pattern)
    if "_pb2" not in path.name and ".venv" not in path.parts[len(ROOT.parts)]
}


def best_of(example):
    """In closed form: the mean regularizer's normal equations."""
    X, y = example["X"], example["y"]
    system = np.kron(2 * (np.eye(5) - 1 / 5) + 2 * 0.01 * np.eye(5), np.eye(3))
    for t in range(5):
        system[3 * t : 3 * t + 3, 3 * t : 3 * t + 3] += X[t].T @ X[t]
    return np.linalg.solve(system, (X.mT @ y).ravel()).reshape(5, 1, 3)


@pytest.fixture
def example():
    manual, names = (ROOT / "docs/development.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    return names


def test_the_manuals_lines_of_numpy_reach_the_optimum(example):
    assert example["optimizer"].certificate().gap < 1e-7
    assert example["optimizer"].models() == pytest.approx(best_of(example), abs=1e-3)


def test_a_codec_that_rounds_the_queries_leaves_the_proof_true(example):
    X, y, v = example["X"], example["y"], np.zeros((5, 1, 3))
    optimizer = Optimizer([Penalty(regularizer="mean", lam=1.0)], list("abcde"), 3)
    for _ in range(40):
        asked = optimizer.ask(np.arange(5))
        asked, tau = replace(asked, w=np.round(asked.w, 2)), asked.tau[:, :, None]
        alpha = np.linalg.solve(np.eye(20) + tau * X @ X.mT, y - X @ (asked.w - tau * v).mT)
        delta_v, v = alpha.mT @ X - v, alpha.mT @ X
        share, loss = (alpha * (y - alpha / 2)).sum(1), (alpha**2 / 2).sum(1)
        assert not optimizer.tell(Updates(asked, delta_v, share, loss)).reasons
        optimizer.step()
    primal, dual, gap = optimizer.certificate()
    assert dual <= example["optimizer"].certificate().primal <= primal and gap < 1e-3


@pytest.mark.parametrize(
    ("state", "owner"),
    [(Member, "membership"), (Scorecard, "delivery")],
)
def test_each_state_has_one_writer(state, owner):
    names = {each.name for each in fields(state)}
    writers = {
        path.stem
        for path, tree in SOURCES.items()
        if "coordinator" in (*path.relative_to(ROOT).parts, path.stem)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in names and ast.unparse(node.value) not in ("self", path.stem)
    }
    assert writers == {owner}


def test_only_their_keepers_write_the_devices_timings():
    writers = {
        path.stem
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Subscript | ast.Attribute)
        if isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") == "write"
        if "timings" in ast.unparse(node.value)
    }
    assert writers == {"scheduler", "attendance", "member"}  # Its pace, its rhythm, its stream.


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"coordinator/{name}.py" for name in ("machine", "training", "scheduler", "delivery")),
        *(f"coordinator/{name}.py" for name in ("membership", "stage", "plan/*", "continual/*")),
        "device_agent/machine.py",
    ],
)
def test_the_state_machines_name_no_method(pattern):
    # `dual` is left out, since it is also the lower bound that any method may prove.
    names = {*METHODS, "minibatch", "tree", "forest", "epsilon"}
    paths = [path for path in SOURCES if path.match(pattern)]
    assert paths
    for path in paths:
        words = re.findall(r"[A-Z]?[a-z]+", path.read_text(encoding="utf-8"))
        assert not names & {word.lower() for word in words}, path


def test_no_method_is_imported_by_a_computed_name():
    calls = (n for tree in SOURCES.values() for n in ast.walk(tree) if isinstance(n, ast.Call))
    imports = [ast.unparse(call) for call in calls if "import" in ast.unparse(call.func)]
    assert not [call for call in imports if "fedmocha.methods" in call]


def test_a_checkpoint_made_in_tuning_outlives_a_change_of_the_search(monkeypatch):
    fleet = random_fleet(4, 3, "squared", rows=20)
    top = Tabletop(fleet, Job())
    before = top.run(lambda: len(top.coordinator.trials) >= 6)
    first = search.Search._first_strength
    monkeypatch.setattr(search.Search, "_first_strength", lambda *each: 7 * first(*each))
    top.coordinator = Coordinator(METHODS, Job(), len(fleet), TIMING, 2, before.snapshot())
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])
    assert top.run().converged and top.coordinator.job.lam not in [t["lam"] for t in before.trials]


def test_a_small_device_lets_nothing_out_and_refines_on_its_meter():
    fleet, seen = random_fleet(3, 3, "squared", rows=20), []
    top = Tabletop({name: fleet[name] for name in ("d0", "d1")}, Job(lam=0.1))
    top.run()
    top.frozen.add("d2")
    top.join("d2", fleet["d2"], min_rows=100, observe=seen.append)
    meter = FlopMeter(1e9)
    for message in top.unread["d2"]:
        if isinstance(message, Welcome):
            message = replace(message, wants_summary=True)
        top.agents["d2"].receive(message, meter)
    assert [type(each) for each in seen] == [Hello, EvaluateResult] and seen[1].train is None
    assert isinstance(message, EvaluateRequest) and meter.elapsed() > 0


def test_an_option_without_effect_is_named_unless_it_comes_from_a_saved_job(tmp_path):
    words = ("simulate", "demo", "--out", tmp_path / "out")
    done = fedmocha(*words, "--lam", 0.1, "--clusters", 4, "--tol", 0.1)
    assert done.returncode == 0 and done.stderr.count("has no effect") == 1
    assert "--clusters has no effect: --regularizer is not clustered" in done.stderr
    job = re.search(r'"job": (\{.*?\})', (tmp_path / "out/result.json").read_text(), re.DOTALL)[1]
    (tmp_path / "job.json").write_text(job)
    assert "no effect" not in fedmocha(*words, "--config", tmp_path / "job.json").stderr
    with pytest.warns(UserWarning, match="`width=` has no effect: `kernel=` is not rbf"):
        MultiTaskRegressor(lam=0.1, width=2.0).fit(np.eye(3), [1, 2, 3])


@pytest.mark.parametrize("side", [1, -1])
def test_an_honest_row_whose_v_falls_to_zero_is_not_called_false(side):
    """Its hinges are all met, and single precision leaves a trace of v on either side."""
    optimizer = Optimizer([Penalty(regularizer="local", lam=1.0)], ["a"], 1)
    first = np.full((1, 1, 1), 0.3)
    fall = -first * (1 + side * 6e-8)
    for delta_v, share in ((first, 0.1), (fall, 0.0), (-(first + fall), 0.0)):
        asked = replace(optimizer.ask(np.arange(1)), w=np.full((1, 1, 1), 2.0))
        found = optimizer.tell(Updates(asked, delta_v, np.full((1, 1), share), np.zeros((1, 1))))
        assert not found.reasons and not found.doubted.any()

"""`fedmocha.api`, as a host program uses it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import Device, FedmochaError, InputError, load_model
from fedmocha.api.added import AddedRows
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.preprocessing.cleaning import clean
from fedmocha.protocol.outline import Wild
from fedmocha.storage.model_file import write_model
from support.processes import Fleet

README = Path(__file__).parents[2] / "README.md"


def rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 3))
    return pd.DataFrame(x, columns=["a", "b", "c"]), (x[:, 0] + x[:, 1] > 0).astype(int)


@pytest.mark.parametrize("kind", ["two", "three", "quantity", "trees"])
def test_every_form_of_rows_gets_the_estimators_answer(tmp_path, kind):
    frame, y = rows(300)
    y = {"three": np.array(["x", "y", "z"])[y + (frame.c > 1)], "quantity": frame.a * 3}.get(
        kind, y
    )
    estimator = MultiTaskRegressor if kind == "quantity" else MultiTaskClassifier
    options = {"model": "trees", "max_rounds": 20} if kind == "trees" else {"lam": 0.01}
    fitted = estimator(**options).fit(frame, y, devices=np.arange(300) % 2)
    write_model(tmp_path / "model.npz", fitted.model_)
    model, new = load_model(tmp_path), rows(9, 1)[0]
    for some in (new, new.assign(b=[np.nan, *new.b[1:]]), new[:1]):
        wanted = fitted.predict(some, devices=[1] * len(some))
        forms = (
            some,
            some[["c", "a", "b"]].assign(other="?"),
            some.to_numpy(),
            some.to_dict("records"),
        )
        for form in (*forms, some.to_numpy().tolist()):
            assert model.predict(form, device="1").tolist() == pytest.approx(wanted.tolist())
    for one in (new.iloc[0], dict(new.iloc[0]), list(new.iloc[0])):
        assert model.predict(one, "1").tolist() == pytest.approx(wanted.tolist())
    assert model.predict([]).shape == (0,)
    if kind != "quantity":
        assert model.predict_proba(new, "0") == pytest.approx(fitted.predict_proba(new, [0] * 9))
    for bad, why in (
        (new[["a", "b"]], "lacks 'c'"),
        (np.ones((2, 4)), "4 columns"),
        ([{"a": "high", "b": 1, "c": 1}], "column 'a': 'high' is not a number"),
        ([[1, 2, 3], [1]], "one length"),
    ):
        with pytest.raises(InputError, match=why):
            model.predict(bad)
    with pytest.raises(InputError, match="past the limit"):
        model.predict([[1, 2, np.inf]], as_is=True)
    with pytest.raises(InputError, match="no device 'nobody'"):
        model.predict(new, "nobody")


def test_devices_train_side_by_side_and_resume_with_their_rows(tmp_path):
    new, truth = rows(200, 9)
    with Fleet(tmp_path) as fleet, ExitStack() as stack:
        fleet.coordinator("--devices", 2, "--lam", 0.01)
        invite = fleet.invite(uses=3).format()
        one, two, empty = (stack.enter_context(Device(tmp_path / n, invite, n)) for n in "abc")
        with pytest.raises(FedmochaError, match="no model yet"):
            one.predict(new)
        frame, y = rows(60)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(one.add, frame.to_dict("records"), y))
        with pytest.raises(TimeoutError, match="no model has come"):
            one.wait_for_model(0.1)
        with pytest.raises(InputError, match="text in 'a'"):
            one.add([{"a": "high", "b": 1, "c": 1}], [1])
        two.add(*rows(60, 1))
        for device in (one, two, empty):
            device.wait_for_model(60)
            assert np.mean(device.predict(new) == truth) > 0.9

        two.close()
        with Device(tmp_path / "b") as again:
            assert np.array_equal(again.predict_proba(new), two.predict_proba(new))
            again.add(*rows(80, 1))  # The first 60 are those that it has.
            again.add(*rows(20, 2))
            again.wait_for_model(60)
            assert fleet.status()["devices"]["b"]["rows"] == 100
        with (
            Device(tmp_path / "d", invite, "d") as late,
            pytest.raises(FedmochaError, match="invite"),
        ):
            late.wait_for_model(60)


def test_the_readmes_program_is_typed_and_leaves_its_host_alone(tmp_path):
    example = re.search(
        r"```python\n(from fedmocha.api.*?)```", README.read_text("utf-8"), re.DOTALL
    )[1]
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, "--lam", 0.01)
        (program := tmp_path / "app.py").write_text(
            "import logging, signal\n"
            "before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)\n"
            f"invite = {fleet.invite().format()!r}\n"
            "rows = new_rows = [{'pulse': 60.0 + i % 2 * 50 + i % 7} for i in range(30)]\n"
            "labels = ['rest', 'run'] * 15\n"
            f"{example}"
            "assert before == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))\n"
            "assert not logging.getLogger().handlers\n"
        )
        done = subprocess.run(
            [sys.executable, program], cwd=tmp_path, capture_output=True, text=True
        )
    assert (done.returncode, done.stderr) == (0, "") and "'run'" in done.stdout
    typed = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=README.parent, capture_output=True
    )
    assert typed.returncode == 0, typed.stdout


def test_an_added_row_may_hold_an_overflow_among_enough_sound_ones(tmp_path):
    frame, y = rows(40)
    added = AddedRows(tmp_path, None, (), None, None, private=False)
    added.add(frame, y)
    added.add({"a": np.inf, "b": 0.0, "c": 0.0}, 1)
    assert clean(added.poll(), None).table.wild == (Wild("a", 1),)
    with pytest.raises(InputError, match="past the limit"):
        added.add(frame.assign(a=np.inf), y)
    added.close()

"""Private training through each interface."""

import json
import tomllib

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from fedmocha.api import Device, load_model
from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.estimators import MultiTaskClassifier, MultiTaskRegressor
from fedmocha.methods.private.finish import _Ridge, finish
from fedmocha.methods.private.mechanism import Batch
from fedmocha.methods.registry import checked
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.private import TARGETS, columns_for, declared, draw
from support.processes import Fleet, fedmocha, wait_until

COLUMNS = '["*"]\nrange = [-4, 4]\n\n[label]\nvalues = [0, 1]\n'


def write(folder, devices=3, rows=600):
    (folder / "data").mkdir()
    (folder / "columns.toml").write_text(COLUMNS)
    files = [folder / "data" / f"d{t}.csv" for t in range(devices)]
    for t, file in enumerate(files):
        np.savetxt(
            file, np.c_[draw("two", rows, t)], "%.5g", ",", header="a,b,c,label", comments=""
        )
    return files


def right(model, device=None):
    x, y = draw("two", 500, 99)
    return np.mean(model.predict(x, device) == y)


@pytest.mark.parametrize("kind", TARGETS)
def test_the_estimators_learn(kind):
    (x, y), (new, truth) = draw(kind, 8000), draw(kind, 800, 1)
    estimator = MultiTaskRegressor if kind == "quantity" else MultiTaskClassifier
    model = estimator(epsilon=4, columns=columns_for(kind)).fit(x, y, devices=np.arange(8000) % 8)
    assert model.n_iter_ == 23 and model.score(new, truth, devices=np.arange(800) % 8) > 0.75
    assert {each["epsilon_spent"] for each in model.result_["privacy"]["devices"].values()} == {4}
    with pytest.raises(InputError, match="columns="):
        estimator(epsilon=4, columns={"*": {"range": [-4, 4]}}).fit(x, y)


def test_lost_replies_cost_no_second_budget():
    fleet = {f"d{t}": declared("two", *draw("two", 600, t)) for t in range(8)}
    coordinator = simulate(fleet, Job(epsilon=4), World(drop=0.3))
    x, y = draw("two", 500, 99)
    assert (
        coordinator.converged
        and np.mean((x @ coordinator.model().coef.mean(axis=0) > 0) == y) > 0.85
    )
    assert all(
        0 < d["epsilon_spent"] <= 4 for d in coordinator.result()["privacy"]["devices"].values()
    )


@pytest.mark.parametrize("rows", [12, 40])
def test_the_leave_one_out_loss_is_that_of_refitting(rows):
    x, y = draw("quantity", rows, width=20)
    loss, step = next(_Ridge(x).squared_path(y, np.zeros(rows)))
    ridge = Ridge(300, fit_intercept=False)
    misses = [
        y[i] - ridge.fit(np.delete(x, i, 0), np.delete(y, i)).predict(x[[i]]) for i in range(rows)
    ]
    assert loss == pytest.approx(np.square(misses).sum() / y.var() / 2)
    assert step == pytest.approx(ridge.fit(x, y).coef_)


@pytest.mark.parametrize("rows", [15, 60])
def test_the_logistic_fit_is_scikit_learns_and_its_loss_near_that_of_refitting(rows):
    x, y = draw("two", rows, width=20)
    loss, step = next(_Ridge(x).logistic_path(2 * y - 1, np.zeros(rows)))
    logistic = LogisticRegression(C=1 / 20, fit_intercept=False, tol=1e-8)
    left_out = cross_val_predict(logistic, x, y, cv=LeaveOneOut(), method="predict_proba")
    assert loss == pytest.approx(log_loss(y, left_out, normalize=False), rel=0.01)
    assert step == pytest.approx(logistic.fit(x, y).coef_[0], abs=1e-3)


@pytest.mark.parametrize("kind", ["two", "quantity"])
def test_a_misleading_fleet_leaves_a_device_as_well_off_as_alone(kind):
    (x, y), (new, _) = draw(kind, 80), draw(kind, 500, 1)
    batch = Batch(x, (2 * y - 1 if kind == "two" else y)[:, None], kind == "quantity")
    alone, misled = (finish(batch, each)[0] for each in (None, np.array([[-30.0, 50, 90, 20]])))
    assert np.corrcoef(new @ alone[:-1], new @ misled[:-1])[0, 1] > 0.999


@pytest.mark.parametrize(
    "options",
    [{"model": "trees"}, {"compare": True}, {"lam": 1.0}, {"window": 128}, {"split": "ordered"}],
)
def test_what_cannot_be_private_is_refused_with_its_name(options):
    with pytest.raises(InputError, match=f"`epsilon=`.*`{next(iter(options))}=`.*: "):
        checked(Job(epsilon=1, **options))


def test_inspect_drafts_the_columns_and_lists_the_messages(tmp_path, capsys):
    (file := tmp_path / "ward.csv").write_text(
        "patient_id,age,wing,label\n"
        + "".join(
            f"p{i},{21 + i * 7 % 60},{['east', 'wést'][i % 2]},{'ab'[i % 3 % 2]}\n"
            for i in range(40)
        )
    )
    assert main(["simulate", str(tmp_path), "--epsilon", "1", "--out", str(tmp_path / "out")]) == 2
    assert "'age'" in (said := capsys.readouterr().err) and "inspect FILE --epsilon" in said
    assert main(["inspect", str(file), "--epsilon", "1"]) == 0
    (columns := tmp_path / "columns.toml").write_text(draft := capsys.readouterr().out, "utf-8")
    assert tomllib.loads(draft) == {
        "label": {"values": ["a", "b"]},
        "age": {"range": [20, 80]},
        "patient_id": {"kind": "ignore"},
        "wing": {"values": ["east", "wést"]},
    }
    with file.open("a") as more:
        more.write("p,old,north,a\np,inf,east,c\n")
    assert main(["inspect", str(file), "--epsilon", "1", "--columns", str(columns)]) == 0
    said = capsys.readouterr().out
    assert "4 to 23" in said and "'age': 20 to 80" in said and "north" not in said


def test_run_writes_released_models_and_nothing_of_the_rows(tmp_path):
    write(tmp_path)
    words = "--epsilon", 4, "--columns", tmp_path / "columns.toml", "--out", tmp_path / "out"
    done = fedmocha("run", tmp_path / "data", *words)
    assert done.returncode == 0 and "has spent ε 4." in done.stdout
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["train_error"] is result["devices"][0]["rows"] is result["gap"] is None
    assert right(load_model(tmp_path / "out"), "d0") > 0.85
    assert fedmocha("report", tmp_path / "out").returncode == 0


def test_a_real_fleet_through_kills_and_a_second_batch(tmp_path):
    files, own = write(tmp_path), ("--columns", tmp_path / "columns.toml", "--epsilon")
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator("--devices", 3, "--epsilon", 4)
        agents = [fleet.agent(file, *own, e) for file, e in zip(files[:2], (2, 9), strict=True)]
        plain = fleet.agent(files[2], state=tmp_path / "plain")
        assert plain.wait() == 2 and "--epsilon" in plain.log
        with Device(
            tmp_path / "app", fleet.invite().format(), "app", epsilon=4, columns=columns_for("two")
        ) as app:
            x, y = draw("two", 600, 5)
            app.add([dict(zip("abc", each, strict=True)) for each in x], y)
            wait_until(lambda: "sent.1" in np.load(tmp_path / "d0" / "ledger.npz"))
            first = np.load(tmp_path / "d0" / "ledger.npz")["sent.0"]
            for process in (agents[0], coordinator):
                process.kill()
                process.start()
            status = fleet.wait_for(lambda status: status["converged"])
            assert right(app.wait_for_model(60)) > 0.9
        assert {n: d["epsilon"] for n, d in status["devices"].items()} == {
            "d0": 2,
            "d1": 4,
            "app": 4,
        }
        assert np.array_equal(np.load(tmp_path / "d0" / "ledger.npz")["sent.0"], first)
        assert "ε spent" in fedmocha("status", "--state", fleet.state).stdout
        released = wait_until(
            lambda: (fleet.state / "model.npz").exists() and load_model(fleet.state)
        )
        assert right(released) > 0.85

        with files[1].open("a") as file:
            np.savetxt(file, np.c_[draw("two", 900, 7)], "%.5g", ",")
        agents[1].says("wrote", times=agents[1].log.count("wrote") + 1)
        assert fedmocha("retrain", "--state", fleet.state).returncode == 0
        fleet.wait_for(lambda later: later["converged"] and later["round"] >= status["round"] + 23)
        assert len(np.load(tmp_path / "d1" / "ledger.npz")["batch"]) == 900

        agents[0].kill()
        assert fleet.agent(files[0]).wait() == 2
        (tmp_path / "d0" / "ledger.npz").unlink()
        lost = fleet.agent(files[0], *own, 2)
        assert lost.wait() == 2 and "no ledger.npz" in lost.log

"""What a private run says of its models, and what a finished model can do."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier

from fedmocha.api import load_model
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.private.budget import STEPS
from fedmocha.methods.private.finish import finish, finished
from fedmocha.methods.private.mechanism import Batch
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.storage.model_file import write_model
from support.private import Interrogation, declared, draw


def rows_of(kind, shuffled):
    rows = {f"d{t}": draw(kind, 1000, t) for t in range(6)}
    return {name: (x, y[::-1].copy() if shuffled else y) for name, (x, y) in rows.items()}


def trained(kind, *, shuffled=False):
    tables = {name: declared(kind, *each) for name, each in rows_of(kind, shuffled).items()}
    return simulate(tables, Job(epsilon=4), World.instant()), tables


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["two", "three", "quantity"])
def test_the_score_is_the_released_models_within_its_noise(kind, shuffled):
    done, tables = trained(kind, shuffled=shuffled)
    model, result = done.model(), done.result()

    y = np.concatenate([y for _, y in rows_of(kind, shuffled).values()])
    scores = np.hstack([model.scores(table, name) for name, table in tables.items()])
    if kind == "quantity":
        error, naive = np.mean(abs(scores[0] - y)), np.mean(abs(y - y.mean()))
    else:
        error, naive = (
            np.mean(model.choices(scores) != y),
            1 - np.bincount(y.astype(int)).max() / 6000,
        )
    score = result["privacy"]["score"]
    # The margin is two deviations. The noise is never seeded, so this allows six, and some bias.
    slack = 3 * score["margin"] + 0.05 * naive
    assert score["naive_error"] - score["error"] == pytest.approx(naive - error, abs=slack)
    assert score["naive_error"] == pytest.approx(naive, abs=slack + 0.2 * naive)
    assert shuffled or result["quality"]["level"] == "good"
    assert result["job"]["loss"] == {"two": "smooth-hinge", "three": "softmax"}.get(kind, "huber")
    assert all(each["epsilon_spent"] == 4 for each in result["privacy"]["devices"].values())


def test_a_device_is_not_credited_with_knowing_its_own_commonest_class():
    random = np.random.default_rng(0)
    rows = [(random.normal(size=(1000, 3)), random.random(1000) < p) for p in (0.1, 0.9) * 3]
    tables = {f"d{t}": declared("two", x, 1.0 * y) for t, (x, y) in enumerate(rows)}

    score = simulate(tables, Job(epsilon=8), World.instant()).result()["privacy"]["score"]

    assert score["naive_error"] == pytest.approx(0.1, abs=0.01 + 3 * score["naive_margin"])


@pytest.mark.parametrize("kind", ["two", "quantity"])
def test_figures_that_are_all_noise_are_not_given(kind):
    tables = {f"d{t}": declared(kind, *draw(kind, 20, t)) for t in range(3)}

    quality = simulate(tables, Job(epsilon=0.05), World.instant()).result()["quality"]

    assert "(" not in quality["headline"] and "each figure" not in quality["detail"]


def test_a_first_few_labels_of_one_class_leave_the_released_models_answers():
    done, tables = trained("two")
    released, (x, y) = done.model().without(set(tables) - {"d0"}), draw("two", 60, 50)

    own = finished(released, declared("two", x[y == 1], y[y == 1]))

    assert own.has_probabilities and own.weights == pytest.approx(3 * released.weights)


def test_a_row_adds_to_one_count_of_the_score_and_the_budget_pays_for_one_score(monkeypatch):
    monkeypatch.setattr(
        "fedmocha.methods.private.noise.Noise.gaussian", lambda _, s, n: np.zeros(n, int)
    )
    x, y = draw("two", 50)
    device = Interrogation(declared("two", x, y))

    last = [device.ask(step, w=[4, 0, 0, 0]) for step in range(STEPS)][-1]

    wrong = (x[:, 0] > 0) != y
    assert last.values[-4:].tolist() == np.bincount(2 * y.astype(int) + wrong).tolist()
    assert last.spent == pytest.approx(1)
    assert device.ask(STEPS - 1, w=[-4, 0, 0, 0]).values.tolist() == last.values.tolist()


@pytest.mark.parametrize("kind", ["two", "three"])
def test_only_a_finished_model_gives_probabilities(kind, tmp_path):
    done, tables = trained(kind)
    released = done.model().without(set(tables) - {"d0"})
    write_model(tmp_path / "released.npz", released)
    write_model(tmp_path / "finished.npz", finished(released, tables["d0"]))
    (x, y), (new, truth) = draw(kind, 1000), draw(kind, 1000, 99)

    chances = load_model(tmp_path / "finished.npz").predict_proba(new)

    rival = OneVsRestClassifier(LogisticRegression(C=10)).fit(x, y).predict_proba(new)
    assert log_loss(truth, chances) < 1.1 * log_loss(truth, rival)
    with pytest.raises(InputError, match="a finished one has"):
        load_model(tmp_path / "released.npz").predict_proba(new)


def test_a_rare_class_is_ranked_as_well_as_alone_whatever_noise_the_fleet_has():
    random, areas = np.random.default_rng(0), []
    for _ in range(40):
        x = (random.random((1300, 12)) < np.geomspace(0.02, 0.5, 12)).astype(float)
        y = random.random(1300) < 1 / (1 + np.exp(3.5 - x[:, [2, 5, 9]] @ [1.5, 1.2, 1]))
        batch = Batch(x[:300], 2.0 * y[:300, None] - 1, False)
        ours = finish(batch, np.append(random.normal(size=12) / 3, -1)[None])[0]
        rival = LogisticRegression().fit(x[:300] / x.std(axis=0), y[:300]).coef_[0] / x.std(axis=0)
        models = ours[:-1], finish(batch, None)[0, :-1], rival
        areas.append([roc_auc_score(y[300:], x[300:] @ each) for each in models])

    ours, *alone = np.mean(areas, axis=0)
    assert ours > max(alone) - 0.005 > 0.55

"""A false figure does not become a proof, and the comparison claims no more than it can."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from fedmocha.coordinator.results.comparison import compare
from fedmocha.core.job import Job
from fedmocha.core.metrics import Scores
from fedmocha.tables.arrays import table_of
from support.objectives import optimum
from support.planted import design, random_fleet
from support.runs import device
from support.tables import run_of, trained
from support.tabletop import Tabletop


@pytest.mark.parametrize("passes", [None, 0.2])
@pytest.mark.parametrize(("field", "change"), [("dual", 0.5), ("dual", 0.05), ("loss", -0.05)])
def test_one_false_figure_is_caught_and_its_device_named(field, change, passes):
    fleet = random_fleet(4, 3, "hinge", rows=20)
    job = Job(loss="hinge", regularizer="mean", lam=0.1, scale="none", max_passes=passes)
    top = Tabletop(fleet, job)
    top.rounds(3)

    def lie_once(reply):
        setattr(reply.payload, field, getattr(reply.payload, field) + change)
        del top.tamper["d2"]

    top.tamper["d2"] = lie_once
    result = top.run().result()
    least = optimum(fleet, top.coordinator.job)
    assert result["converged"] and result["dual"] <= least * (1 + 1e-6)
    assert least * (1 - 1e-6) <= result["primal"] <= least * 1.0011
    if passes is None:
        assert [each["name"] for each in result["devices"] if each["last_error"]] == ["d2"]


def test_the_baseline_with_an_intercept_a_device_has_its_closed_form():
    fleet = random_fleet(4, 3, "squared", rows=20)
    run = run_of(fleet, regularizer="intercepts", lam=0.05, ridge=0.01, scale="none", tol=1e-8)
    # The unknowns are the three shared weights and then the four intercepts.
    system, right = np.zeros((7, 7)), np.zeros(7)
    for t, table in enumerate(fleet.values()):
        own, rows = np.array([0, 1, 2, 3 + t]), design(table)
        system[np.ix_(own, own)] += rows.T @ rows / len(rows)
        right[own] += rows.T @ table.target / len(rows)
    system[:3, :3] += 2 * 0.05 * 4 * np.eye(3)
    system[3:, 3:] += 2 * 0.05 / 4 + 2 * 0.01 * (np.eye(4) - 1 / 4)
    best = np.linalg.solve(system, right)
    assert run.converged and run.model().coef == pytest.approx(np.tile(best[:3], (4, 1)), abs=1e-3)
    assert run.model().intercept == pytest.approx(best[3:], abs=1e-3)


def test_devices_that_differ_only_in_level_have_a_rival_that_knows_it():
    random = np.random.default_rng(0)
    rows, slopes = random.normal(size=(10, 24, 8)), random.normal(size=8)
    targets = rows @ slopes + 3 * random.normal(size=(10, 1)) + random.normal(size=(10, 24))
    fleet = {f"d{t}": table_of(rows[t], targets[t]) for t in range(10)}
    result = trained(fleet, compare=True)
    errors = {name: each["test_error"] for name, each in result["comparison"].items()}
    assert errors["intercepts"] < 0.9 * min(errors["local"], errors["global"])
    verdict = result["verdict"]
    assert verdict["outcome"] != "better" and "an intercept a device" in verdict["headline"]
    assert (verdict["devices"], verdict["rows"]) == (10, 60) and "60 rows of 10" in verdict[
        "detail"
    ]


def test_what_ran_out_of_rounds_is_said():
    fleet = random_fleet(4, 3, "squared", rows=20)
    assert trained(fleet, max_rounds=12)["cut_short"] == ["tuning"]
    result = trained(fleet, compare=True, max_rounds=70)
    assert "tuning" in result["cut_short"] and "Cut short" in result["verdict"]["detail"]
    assert trained(fleet, compare=True)["cut_short"] == []


@pytest.mark.parametrize("seed", range(12))
def test_a_tie_is_what_a_paired_test_cannot_tell_apart_in_the_measure_optimised(seed):
    random = np.random.default_rng(seed)
    own = random.uniform(0.3, 0.6, 12)
    theirs = own + random.normal(random.choice([-0.03, 0, 0.03]), 0.04, 12)

    def scored(error, loss):
        return Scores(50, error, None, None, loss, loss, 0.3)

    devices = [
        device(f"d{t}", t, test=scored(0.1, own[t]), baselines={"local": scored(0.4, theirs[t])})
        for t in range(12)
    ]
    found, test = compare(Job(loss="logistic"), devices), ttest_rel(theirs, own)
    expected = "tie" if test.pvalue > 0.05 else "better" if test.statistic > 0 else "worse"
    assert (found.measure, found.deciding.outcome) == ("log loss", expected)

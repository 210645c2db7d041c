"""Devices that are solved together answer as they would by themselves."""

from unittest.mock import patch

import numpy as np
import pytest

from fedmocha.core.job import Job
from fedmocha.device_agent.solver import group
from fedmocha.methods.dual import client, strategy
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.objectives import optimum
from support.planted import random_fleet


def largest_group_in(run):
    with patch.object(client, "GroupSolver", wraps=client.GroupSolver) as made:
        return run(), max(len(call.args[1]) - 1 for call in made.call_args_list)


def apart(fleet, job, world):
    """Every device is a group of one, and too large for the compiled first pass."""
    with patch.object(client, "MOST_SMALL_CELLS", 0), patch.object(group, "MOST_SMALL_CELLS", 0):
        return simulate(fleet, job, world)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("regularizer", ["covariance", "global"])
@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared", "huber"])
def test_a_group_reaches_cvxpys_optimum(loss, regularizer, quantised):
    fleet = random_fleet(7, 4, loss, rows=70)
    job = Job(loss=loss, regularizer=regularizer, lam=0.02, ridge=0.01, scale="none", tol=1e-4)
    with patch.object(strategy, "_FEWEST_QUANTISED", 0 if quantised else 64):
        ended, devices = largest_group_in(lambda: simulate(fleet, job))
    assert ended.converged and devices == 7
    least = optimum(fleet, ended.job)
    assert ended.dual <= least * (1 + 1e-5) and ended.primal == pytest.approx(least, rel=2e-4)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_tuning_scores_are_those_of_devices_by_themselves(loss):
    fleet, job = random_fleet(8, 4, loss, rows=80), Job(loss=loss, theta=1e-6)
    together, alone = (run(fleet, job, World.instant()) for run in (simulate, apart))
    errors = [[trial["error"] for trial in each.trials[:3]] for each in (together, alone)]
    np.testing.assert_allclose(*errors, rtol=2e-3)


def test_a_device_with_little_time_is_cut_short_and_the_others_are_not():
    fleet = random_fleet(8, 6, "logistic", rows=100)
    world = World(slowdown={"d0": 1e4})
    job = Job(loss="logistic", lam=1e-4, deadline=0.1, max_rounds=1, regularizer="mean")
    ended = simulate(fleet, job, world)
    solved = {
        name: each.timing.solved for name, each in ended.devices.items() if each.timing.passes
    }
    assert not solved.pop("d0", False) and len(solved) == 7 and all(solved.values())

"""The noise in what really leaves a device, at every step.

It comes from the system's randomness, as in use. Each bound fails by chance once in 10¹⁰ runs.
"""

import random

import numpy as np
import pytest
from scipy import stats

from fedmocha.methods.private import client, holder
from fedmocha.methods.private.budget import FIRST_GRADIENT, STEPS, score_sum, sums_of
from fedmocha.methods.private.noise import Noise
from support.private import Interrogation, OnDisk, columns_for, declared, draw

WIDTH, CHANCE = 11, 1e-10
MOST_DEVIATIONS = stats.norm.isf(CHANCE / 2)


def answers(table):
    device = Interrogation(table, epsilon=1.0, seed=None)
    return [device.ask(step, w=0.1).values.astype(float) for step in range(STEPS)], device.budget


def standard_noise(monkeypatch, kind, runs):
    """For each sum of each step: runs × its numbers, in the deviations that its share pays for."""
    table = declared(kind, *draw(kind, 20, width=WIDTH))
    with monkeypatch.context() as patch:
        patch.setattr(Noise, "gaussian", lambda _, sigma, count: np.zeros(count, int))
        exact, budget = answers(table)
    released, found = [answers(table)[0] for _ in range(runs)], []
    outputs, regression = (3, False) if kind == "three" else (1, True)
    for step in range(STEPS):
        score = [score_sum(outputs, regression=regression)] * (step == STEPS - 1)
        noise = np.array([each[step] for each in released]) - exact[step]
        for each in sums_of(step, WIDTH + 1, outputs, regression=regression) + score:
            deviations = np.full(each.size, (2 * budget.rho * each.share) ** -0.5)
            if each.kind == "moment":
                deviations[WIDTH + 1 :] /= 2**0.5  # Each entry off the diagonal stands for two.
            own, noise = np.split(noise, [each.size], axis=1)
            found.append(own / deviations)
        assert noise.size == 0
    return found


def faults(sums):
    found = set()
    for noise in (*sums, np.hstack(sums)):
        low, high = stats.chi2.ppf([CHANCE, 1 - CHANCE], noise.size)
        if not low < np.square(noise).sum() < high:
            found.add("variance")
    every, gradients = np.hstack(sums), np.array(sums[FIRST_GRADIENT - STEPS - 1 : -1])
    pairs = {
        "within a vector": [(each[:, :-1], each[:, 1:]) for each in sums if each.shape[1] > 1],
        "between steps": [(gradients[:-1], gradients[1:])],
        "between runs": [(every[:-1], every[1:])],
    }
    for name, neighbours in pairs.items():
        for one, other in neighbours:
            # Signs, so that the bound is exact: along a chain, their products are fair coins.
            agreeing = np.sum((one > 0) == (other > 0))
            if abs(2 * agreeing - one.size) > (MOST_DEVIATIONS + 0.5) * one.size**0.5:
                found.add(name)
    return found


@pytest.mark.parametrize("kind", ["three", "quantity"])
def test_every_sum_has_independent_noise_of_the_variance_that_it_pays_for(monkeypatch, kind):
    assert faults(standard_noise(monkeypatch, kind, 30)) == set()


def no_noise_in_the_first_rounds(monkeypatch):
    release = client.release

    class Silent:
        def gaussian(self, sigma, count):
            return np.zeros(count, int)

    def planted(batch, wanted, frame, w, rho, noise):
        noise = noise if wanted.kind == "gradient" else Silent()
        return release(batch, wanted, frame, w, rho, noise)

    monkeypatch.setattr(client, "release", planted)


def a_fixed_seed(monkeypatch):
    monkeypatch.setattr(holder, "Noise", lambda _: Noise(random.Random(0).randbytes))


def one_value_for_a_vector(monkeypatch):
    gaussian = Noise.gaussian
    monkeypatch.setattr(Noise, "gaussian", lambda *given: gaussian(*given[:2], 1).repeat(given[2]))


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (no_noise_in_the_first_rounds, "variance"),
        (a_fixed_seed, "between runs"),
        (one_value_for_a_vector, "within a vector"),
    ],
)
def test_a_planted_bug_in_the_noise_is_caught(monkeypatch, plant, fault):
    plant(monkeypatch)
    assert fault in faults(standard_noise(monkeypatch, "three", 3))


def test_two_real_devices_with_the_same_rows_draw_different_noise(tmp_path):
    values = []
    for name in "ab":
        with OnDisk(tmp_path / name, columns_for("two")) as device:
            device.add(*draw("two", 20))
            device.begin()
            values.append(device.ask(0).values)
    assert (values[0] != values[1]).all()

"""Small devices answer many times while a large one answers once."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.job import Job
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.arrays import table_of

EFFECTS = np.random.default_rng(0).normal(size=300) * 5


def shops(sizes, **reading):
    random, fleet = np.random.default_rng(1), {}
    for number, size in enumerate(sizes):
        codes, x = random.integers(len(EFFECTS), size=size), random.normal(size=size)
        frame = pd.DataFrame({"x": x, "shop": [f"s{code}" for code in codes]})
        target = EFFECTS[codes] + x + random.normal(size=size)
        fleet[f"d{number}"] = table_of(frame, target, **reading)
    return fleet


@pytest.mark.parametrize("small", [2, 6])
def test_tuning_waits_for_the_devices_that_have_most_of_the_rows(small):
    fleet = shops([1_500, 1_500, *[40] * small], columns={"shop": {"kind": "category"}})
    patient = simulate(fleet, Job(), World.instant()).result()
    hurried = simulate(fleet, Job(), World(speed=1e8)).result()
    assert hurried["validation"]["rows"] > patient["validation"]["rows"] / 2
    assert hurried["validation_error"] < 1.2 * patient["validation_error"]


def test_a_device_that_takes_the_fleets_category_for_identifiers_is_named():
    notes = simulate(shops([1_500, 1_500, 40]), Job(lam=1e-3), World.instant()).result()["notes"]
    (note,) = [each for each in notes if "learns nothing from 'shop'" in each]
    assert "'d2'" in note and "'d0'" not in note

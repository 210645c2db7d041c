"""What a wide fleet need not send."""

from dataclasses import replace

import numpy as np
import pytest

from fedmocha.core.job import Job
from fedmocha.methods.dual.messages import DualState
from fedmocha.protocol.messages import EvaluateRequest
from fedmocha.protocol.outline import Summary
from fedmocha.protos.codec import encode
from fedmocha.tables.fleet import from_arrays
from support.planted import random_fleet
from support.tabletop import TIMING, Tabletop

FREE = replace(TIMING, bytes_cost=False)


class Watched(Tabletop):
    def __init__(self, *arguments, on_offer=lambda name: None):
        self.offers, self.on_offer = [], on_offer
        super().__init__(*arguments)

    def post(self, sends):
        for name, message in sends:
            if isinstance(message, EvaluateRequest):
                self.offers.append((name, message))
                self.on_offer(name)
        super().post(sends)


def has_the_coordinators_models(table):
    model = table.coordinator.model()
    return all(
        np.array_equal(agent.model.weights[0], model.weights_of(name).astype(np.float32))
        for name, agent in table.agents.items()
    )


@pytest.mark.parametrize("test_fraction", [0, 0.25])
def test_a_model_that_a_device_has_reached_is_not_sent_back_to_it(test_fraction):
    fleet, job = random_fleet(4, 200, "logistic", 40), Job(lam=0.1, test_fraction=test_fraction)
    table = Watched(fleet, job)
    assert table.run().converged and has_the_coordinators_models(table)
    assert len(table.offers) == 4 and all(len(encode(offer)) < 80 for _, offer in table.offers)
    whole = Tabletop(fleet, job, FREE).run().result()
    for figure in ("train_log_loss", "test_log_loss")[: 1 + bool(test_fraction)]:
        assert table.coordinator.result()[figure] == pytest.approx(whole[figure], rel=0.05)


def forget(client):
    client.states.held[0] = {}


def test_a_device_that_has_it_no_more_is_sent_all_of_it():
    table = Watched(random_fleet(4, 200, "logistic", 40), Job(lam=0.1))
    table.on_offer = lambda name: name == "d0" and forget(table.agents[name].holder.seat.client)
    assert table.run().converged and has_the_coordinators_models(table)
    short, whole = (offer.payload for name, offer in table.offers if name == "d0")
    assert isinstance(short, DualState) and whole.weights.size == 201


@pytest.mark.parametrize(("scale", "error"), [("standard", 0.004), ("center", 0.125)])
def test_many_columns_means_and_spreads_are_near_enough_in_half_the_bytes(scale, error):
    random = np.random.default_rng(0)
    x = (random.normal(size=(150, 300)) + random.normal(size=300)) * np.geomspace(1e-3, 1e3, 300)
    x[:, 0], x[:, 1] = 0.1, 1e6 + random.normal(size=150)
    fleet = from_arrays(x, random.random(150) < 0.5, np.arange(150) % 3)
    short, exact = (Tabletop(fleet, Job(lam=1.0, scale=scale), each) for each in (TIMING, FREE))
    short.deliver(), exact.deliver()
    schema = short.coordinator.members.schema
    assert schema.means[0] == np.float32(0.1) and schema.spreads[0] < 1e-9
    assert (abs(schema.means - x.mean(axis=0)) <= x.std(axis=0) / 16)[1:].all()
    assert schema.spreads[1:] == pytest.approx(x.std(axis=0)[1:], rel=error)
    assert exact.coordinator.members.schema.spreads[2:] == pytest.approx(x.std(axis=0)[2:], 1e-6)
    ours, theirs = (
        len(encode(next(said for _, said in each.said if isinstance(said, Summary))))
        for each in (short, exact)
    )
    assert ours < 0.55 * theirs

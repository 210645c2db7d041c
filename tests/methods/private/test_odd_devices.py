"""No one device can end a private fleet, or strand the others' budgets."""

import random
from collections import deque
from dataclasses import replace

import numpy as np

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.device_agent.machine import Agent
from fedmocha.methods.private.budget import STEPS, Budget
from fedmocha.methods.private.holder import PrivateHolder
from fedmocha.methods.registry import METHODS
from fedmocha.tables.pieces import joined
from support.chaos import as_stored
from support.private import Interrogation, declared, draw
from support.tabletop import TIMING, Tabletop

JOB = Job(epsilon=8)


class PrivateTop(Tabletop):
    def __init__(self, devices=4):
        self.ledgers = {}
        self.tables = {f"d{t}": declared("two", *draw("two", 500, t)) for t in range(devices)}
        super().__init__(self.tables, JOB)

    def join(self, name, table):
        def record(ledger):
            self.ledgers[name] = ledger

        options = {"ledger": self.ledgers.get(name), "record": record}
        options["entropy"] = random.Random(name).randbytes
        self.agents[name] = Agent(PrivateHolder(name, table, Budget(8, 1e-7), **options), 1)
        self.unread[name] = deque()
        self.say(name, [self.agents[name].hello()])

    def restart(self, saved=None):
        self.coordinator = Coordinator(METHODS, JOB, len(self.tables), TIMING, 2, saved)
        for name, table in self.tables.items():
            self.join(name, table)


def right(model, device):
    x, y = draw("two", 500, 99)
    return np.mean((model.scores(declared("two", x, y), device)[0] > 0) == y)


def spent_elsewhere(batches):
    """A table, and a ledger that has been through so many batches of another fleet."""
    device = Interrogation(declared("two", *draw("two", 300, 50)))
    for batch in range(batches):
        for step in range(STEPS):
            device.ask(step, batch, w=-30.0)
    return device.table, device.disk


def test_a_device_from_another_fleet_costs_the_others_nothing():
    for batches in (1, 4):
        top = PrivateTop()
        top.rounds(8)
        table, top.ledgers["stranger"] = spent_elsewhere(batches)
        top.join("stranger", table)
        coordinator = top.run()
        privacy = coordinator.result()["privacy"]
        assert coordinator.converged and right(coordinator.model(), "d0") > 0.85
        assert (privacy["batch"], privacy["missed"]) == (0, ["stranger"])
        assert all(len(top.ledgers[name].sent) == STEPS for name in top.tables)


def test_one_that_joins_a_finished_fleet_leaves_its_models_alone():
    top = PrivateTop()
    before = top.run().model()
    table, top.ledgers["stranger"] = spent_elsewhere(3)
    top.join("stranger", table)
    after = top.run().model()
    np.testing.assert_allclose(after.weights_of("d0"), before.weights_of("d0"))
    assert top.agents["stranger"].model is not None


def test_a_coordinator_that_has_lost_its_state_rebuilds_the_last_batch_from_the_ledgers():
    top = PrivateTop()
    top.run()
    for t, name in enumerate(top.tables):
        top.tables[name] = joined([top.tables[name], declared("two", *draw("two", 500, 9 + t))])
        top.agents[name].replace_table(top.tables[name])
    top.coordinator.retrain(top.now)
    assert top.run().result()["privacy"]["batch"] == 1
    sent = dict(top.ledgers)
    top.restart()
    coordinator = top.run()
    assert coordinator.converged and right(coordinator.model(), "d0") > 0.85
    assert coordinator.result()["privacy"]["batch"] == 1 and top.ledgers == sent


def test_rows_that_are_too_few_for_a_batch_wait_for_more():
    top = PrivateTop()
    top.run()
    for turn, count in enumerate([1, 1, 200], 1):
        for t, name in enumerate(top.tables):
            more = declared("two", *draw("two", count, 10 * turn + t))
            top.tables[name] = joined([top.tables[name], more])
            top.agents[name].replace_table(top.tables[name])
        top.coordinator.retrain(top.now)
        assert top.run().result()["privacy"]["no_new_rows"] == (count == 1)
    ledger = top.ledgers["d0"]
    assert (len(ledger.batch), ledger.carried, len(ledger.sent)) == (202, 2, STEPS)


def test_a_reply_that_is_not_solved_does_not_end_the_service():
    top = PrivateTop()
    top.tamper["d1"] = lambda reply: setattr(reply, "solved", False)
    assert top.run().converged


def test_a_device_that_missed_every_round_is_named_and_has_the_fleets_model():
    top = PrivateTop()
    top.run(lambda: top.coordinator.phase == "training")
    top.frozen.add("d3")
    top.post(top.coordinator.disconnected("d3", top.now))
    coordinator = top.run()
    result = coordinator.result()
    assert result["missing"] == result["privacy"]["missed"] == ["d3"]
    assert coordinator.exit_status == 3 and right(coordinator.model(), "d3") > 0.85
    health = Views(coordinator.run).status(limit=10).health
    assert health.level == "warning" and "'d3'" in health.detail
    assert coordinator.model().privacy == "released"


def test_a_fleet_with_no_model_does_not_say_that_it_converged():
    top = PrivateTop(2)
    for name in top.tables:
        top.ledgers[name] = replace(spent_elsewhere(1)[1], terms="another job")
    top.restart()
    coordinator = top.run()
    assert coordinator.model() is None and not coordinator.converged


def test_the_coordinator_remembers_a_name_through_a_new_job():
    top = PrivateTop()
    saved = as_stored(top.run().snapshot())
    top.coordinator = Coordinator(METHODS, Job(epsilon=4), 4, TIMING, 2, saved)
    del top.ledgers["d0"]
    for name, table in top.tables.items():
        top.join(name, table)
    top.run()
    assert len(top.ledgers["d0"].batch) == 0 and top.ledgers["d0"].rows.inherited
    assert not top.ledgers["d1"].rows.inherited

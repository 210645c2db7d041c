"""Fleets that only trees can learn, and the fault simulation for them.

`python -m support.forests FIRST LAST`, in the tests folder, runs a range of seeds by hand.
"""

import logging
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from fedmocha.core.errors import PeerError
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.trees import strategy
from fedmocha.methods.trees.booster import adapt
from fedmocha.methods.trees.terms import shrinkages
from fedmocha.protocol.messages import EvaluateRequest, FitResult
from fedmocha.protos.codec import decode_downlink
from support.chaos import FaultPlan, freely_appended

KINDS = ("two", "several", "quantity")


def table_for(kind, random, rows, *, shift=0.0, size=1.0, features=4):
    """No line parts these classes. `shift` moves a device's own boundary."""
    x = random.uniform(-1, 1, (rows, features))
    inner, high = abs(x[:, 0] - shift) < 0.5, abs(x[:, 1]) > 0.5
    quantity = size * (10 + 2 * inner + high + 0.1 * random.normal(size=rows))
    target = {"two": inner, "several": np.where(inner, 2, high), "quantity": quantity}[kind]
    return Table(x, tuple(f"f{j}" for j in range(features)), target.astype(float))


def odd_table_for(kind, need, random, rows):
    """Of a device that needs another `column`, another `range` of one, or another `rule`."""
    table = table_for(kind, random, rows)
    x, y = table.numbers, table.target
    if need == "rule":
        return replace(table, target={"two": 1 - y, "several": (y + 1) % 3}.get(kind, 23 - y))
    moved = np.column_stack([0.4 * x[:, 0] + 1.5, x[:, 1:]])
    return replace(table, numbers=moved if need == "range" else x[:, ::-1].copy())


def fleet_for(kind, devices=4, rows=120, seed=0, **options):
    random = np.random.default_rng(seed)
    return {f"d{t}": table_for(kind, random, rows, **options) for t in range(devices)}


def error_of(model, table, name):
    scores = model.scores(table, name)
    if model.schema.classes:
        return np.mean(np.array(model.labels(scores), float) != table.target)
    return np.sqrt(np.mean((scores[0] - table.target) ** 2))


def assert_own_values(model, table, name):
    """The device's model is what its rows make of the fleet's forest, whatever befell it."""
    replayed = adapt(model, table, name, FlopMeter(1e12))
    np.testing.assert_allclose(model.weights_of(name), replayed.weights[0], rtol=1e-5, atol=1e-7)


class TreesFaultPlan(FaultPlan):
    def draw_job(self):
        self.kind = self.random.choice(KINDS)
        return Job(model="trees", folds=3, test_fraction=self.random.choice([0, 0.25]))

    def draw_table(self):
        return table_for(self.kind, self.numbers, self.random.choice([40, 60, 90]))

    def draw_more(self, table):
        return table_for(self.kind, self.numbers, 12)

    def falsify(self, result):
        growth, junk = result.payload, self.luck.choice([b"\x00\x7e", b"\xff\x7b", b"\x01"])
        name = self.luck.choice(["sums", "trees", "values"])
        parts = tuple(junk * max(len(each) // 2, 1) for each in getattr(growth, name))
        result.payload = replace(growth, **{name: parts})

    def arrive_down(self, host, stream, data):
        if host.stream is None or stream not in (None, host.stream):
            return
        meter, message = FlopMeter(30 * host.speed), decode_downlink(data)
        try:
            answers = host.agent.receive(message, meter)
        except PeerError:
            # Only here can a short model be overtaken by the requests for another forest.
            assert isinstance(message, EvaluateRequest) and not message.payload.bin_edges
            return
        for answer in answers:
            lies = self.now < self.fault_seconds and self.luck.random() < self.lies
            if lies and isinstance(answer, FitResult) and not answer.resync:
                self.falsify(answer)
            self.send(host, "up", answer, self.now + meter.elapsed())

    def check_safety(self):
        coordinator = self.coordinator
        if self.luck.random() < 0.05 and (model := coordinator.model()):
            assert np.isfinite(model.weights).all()
            statuses = {coordinator.devices[name].status for name in model.devices}
            assert "left-out" not in statuses
            self.checks += 1

    def check_outcome(self):
        coordinator = self.coordinator
        assert coordinator.phase == "finished" and coordinator.converged, "it did not converge"
        model = self.check_delivered(tolerance=0)
        for name, host in self.hosts.items():
            declined = coordinator.devices[name].scores.declined
            assert declined or np.array_equal(host.agent.model.leaves, model.leaves)
            holder = host.agent.holder
            table = host.table.take(slice(*holder.champion.span()))
            if (rows := holder.seat.client.examples.rows[0]) is not None:
                appended = np.arange(holder.data.data_version.summarised or len(table), len(table))
                table = table.take(np.concatenate([rows, appended]))
            # A device that has been set apart has a shrinkage of its own.
            apart = name in coordinator.result()["trees"].get("apart", ())
            shrinkage = shrinkages(model.schema)[0] if apart else model.shrinkage
            assert_own_values(replace(model, shrinkage=shrinkage), table, name)
        fresh = table_for(self.kind, self.numbers, 200)
        errors = [error_of(model, fresh, name) for name in self.hosts]
        assert np.mean(errors) < (0.9 if self.kind == "quantity" else 0.3), "it learned nothing"


def run_trees_fault_plan(seed):
    plan = TreesFaultPlan(seed)
    try:
        with patch.object(strategy, "MOST_TUNED_TREES", 120), freely_appended():
            plan.run()
    except Exception as error:
        error.add_note(f"seed {seed}, at {plan.now:.3f} s, round {plan.coordinator.round}")
        raise


if __name__ == "__main__":
    logging.disable()
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    print(f"{len(list(map(run_trees_fault_plan, seeds)))} seeds passed")

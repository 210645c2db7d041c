"""A small fleet under random faults, with safety checked after every event.

`python -m support.chaos FIRST LAST`, in the tests folder, runs a range of seeds by hand.
"""

import heapq
import itertools
import json
import logging
import math
import random
import sys
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import pairs
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.core.snapshot import Snapshot
from fedmocha.data.table import Table
from fedmocha.device_agent import local_dataset
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.agents import ordinary_agent
from fedmocha.methods.dual import strategy as dual
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import (
    DataAppended,
    EvaluateRequest,
    EvaluateResult,
    FitRequest,
    FitResult,
    Goodbye,
    Hello,
)
from fedmocha.protos.codec import decode_downlink, decode_uplink, encode
from fedmocha.tables.pieces import Appended, joined
from support.objectives import given_omega, optimum

FEATURES = 3
NEW_CLASS = 7
RECOVERY_SECONDS = 3_000.0  # Seconds allowed afterwards.
TIMING = Timing(
    first_deadline=0.3,
    shortest_deadline=0.05,
    resend_after=0,
    forget_after=2.0,
    offer_every=0.5,
    rest_after_pull=0.1,
)
# The others are sent in order and arrive unless their stream breaks, as on any TCP connection.
UNRELIABLE = (FitRequest, FitResult, EvaluateRequest, EvaluateResult)


def as_stored(snapshot):
    arrays = {name: array.copy() for name, array in snapshot.arrays.items()}
    return Snapshot(json.loads(json.dumps(snapshot.values)), arrays)


def design(table):
    return np.column_stack([table.numbers, np.ones(len(table))])


def among_classes(table, classes):
    return (
        table.take(np.flatnonzero(np.isin(table.target, np.array(classes, float))))
        if classes
        else table
    )


def problems_of(fleet, classes):
    """One fleet for each output, with that class against the rest."""
    if not classes:
        return [fleet]
    fleet = {name: among_classes(table, classes) for name, table in fleet.items()}
    return [
        {
            name: replace(t, target=np.where(t.target == float(c), 1.0, -1.0))
            for name, t in fleet.items()
        }
        for c in (classes if len(classes) > 2 else classes[1:])
    ]


def objective(fleet, job, w):
    scores = [design(table) @ model for table, model in zip(fleet.values(), w, strict=True)]
    pairs = zip(scores, (table.target for table in fleet.values()), strict=True)
    if job.loss == "hinge":
        loss = sum(np.maximum(1 - s * y, 0).mean() for s, y in pairs)
    else:
        loss = sum(((s - y) ** 2).mean() / 2 for s, y in pairs)
    if job.regularizer == "global":
        return loss + job.lam * (w**2).sum()
    if job.regularizer == "mixed":
        apart, shared = (w - w.mean(0))[:, :-1], job.shared * len(w) * (w.mean(0) ** 2).sum()
        loss += shared + job.intercept_ridge * len(w) * w[:, -1].var()
        return loss + job.lam * np.linalg.norm(apart, "nuc") ** 2 + job.ridge * (apart**2).sum()
    tie = (
        np.linalg.norm(w, "nuc") ** 2
        if job.regularizer == "covariance"
        else w.var(0).sum() * len(w)
    )
    return loss + job.lam * tie + job.ridge * (w**2).sum()


def least_objective(fleet, job):
    """In closed form where there is one, since CVXPY is slow for thousands of seeds."""
    if (job.loss, job.regularizer) != ("squared", "mean"):
        return optimum(fleet, job)
    size = FEATURES + 1
    coupling = job.lam * given_omega(job, list(fleet)) + job.ridge * np.eye(len(fleet))
    system, right = np.kron(2 * coupling, np.eye(size)), []
    for t, table in enumerate(fleet.values()):
        rows, block = design(table), slice(t * size, (t + 1) * size)
        system[block, block] += rows.T @ rows / len(rows)
        right.append(rows.T @ table.target / len(rows))
    return objective(fleet, job, np.linalg.solve(system, np.concatenate(right)).reshape(-1, size))


class Host:
    def __init__(self, name, table, speed):
        self.name, self.table, self.speed = name, table, speed
        self.source = table
        self.agent, self.backups = None, [None]
        self.stream = None
        self.cut_until = self.busy_until = 0.0
        self.sleeps, self.visit = None, None
        self.in_order = {"up": 0.0, "down": 0.0}


class FaultPlan:
    fault_seconds, timing = 6.0, TIMING

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.job = self.draw_job()
        self.luck = random.Random(-seed - 1)
        self.lies = self.luck.choice([0, 0, 0.1])
        self.loss = self.random.choice([0, 0.1, 0.4])
        self.direction = self.numbers.normal(size=FEATURES)
        self.now, self.events, self.ids = 0.0, [], itertools.count(1)
        self.hosts, self.backups = {}, [None]
        self.tables, self.true_v, self.optima = {}, {}, {}
        self.checks = 0
        self.expected = self.random.randint(2, 4)
        self.coordinator = self.new_coordinator(None)
        for _ in range(self.expected):
            self.join()
        self.plan_faults()
        self.naps = random.Random(f"naps {seed}")
        self.longest_nap = self.naps.choice([0, 0, 0.1, 0.8])
        """Most devices of such a plan leave when told that they may, as under `--once`."""

    def plan_faults(self):
        for _ in range(self.random.randint(5, 40)):
            self.at(self.random.uniform(0, self.fault_seconds), self.strike)

    def draw_job(self):
        pick = self.random.choices
        loss, regularizer = pick(
            [
                ("squared", "mean"),
                ("hinge", "mean"),
                ("hinge", "covariance"),
                ("squared", "global"),
                ("squared", "mixed"),
            ],
            [6, 1, 1, 1, 1],
        )[0]
        method = pick(["splitting", "mocha"], [3, regularizer == "mean"])[0]
        tuned = method == "splitting" and self.random.random() < 0.15
        return Job(
            loss=loss,
            regularizer=regularizer,
            method=method,
            lam=None if tuned else 0.1,
            ridge=None if tuned else 0.05,
            **dict.fromkeys(
                ("shared", "intercept_ridge"), 0.03 if regularizer == "mixed" else None
            ),
            gamma=pick([1.0, 0.5])[0],
            scale="none",
            folds=2,
            tol=1e-4,
            max_passes=pick([None, 2.0])[0],
        )

    def draw_table(self):
        rows = self.numbers.normal(size=(self.random.randint(4, 14), FEATURES))
        target = rows @ (self.direction + self.numbers.normal(size=FEATURES) / 2)
        target += self.numbers.normal(size=len(rows)) / 2
        if self.job.loss == "hinge":
            target = np.concatenate([[1, -1], np.sign(target[2:])])
        return Table(rows, None, target)

    def new_coordinator(self, saved):
        return Coordinator(
            METHODS,
            self.job,
            self.expected,
            self.timing,
            next(self.ids),
            saved and as_stored(saved),
            continual=True,
        )

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (time, next(self.ids), action, arguments))

    # Faults

    def strike(self):
        host = self.random.choice(list(self.hosts.values()))
        self.random.choice(
            [
                *[self.back_up] * 3,
                self.crash_coordinator,
                self.join,
                lambda: self.crash_agent(host),
                lambda: self.break_stream(host),
                lambda: self.partition(host),
                lambda: self.change_rows(host),
                *[lambda: self.append_rows(host)] * 2,
                lambda: self.leave_out(host),
                self.retrain,
            ]
        )()

    def back_up(self):
        self.backups.append(as_stored(self.coordinator.snapshot()))
        for host in self.hosts.values():
            host.backups.append(as_stored(host.agent.holder.snapshot()))

    def some_backup(self, backups):
        """Usually the latest; otherwise a stale one, or none at all."""
        return backups[-1] if self.random.random() < 0.6 else self.random.choice(backups)

    def crash_coordinator(self):
        for host in self.hosts.values():
            self.break_stream(host)
        self.coordinator = self.new_coordinator(self.some_backup(self.backups))

    def crash_agent(self, host):
        self.break_stream(host)
        host.source = host.table
        saved, salt = self.some_backup(host.backups), self.random.randbytes(8)
        host.agent = ordinary_agent(
            host.name,
            host.table,
            next(self.ids),
            saved=saved and as_stored(saved),
            salt=salt,
            model=host.agent and host.agent.model,
        )

    def join(self):
        if len(self.hosts) < 6:
            host = Host(f"d{len(self.hosts)}", self.draw_table(), self.random.choice([1e5, 1e8]))
            self.hosts[host.name] = host
            self.crash_agent(host)
            self.at(self.now + self.random.random() / 10, self.connect, host)

    def break_stream(self, host):
        if host.stream is not None:
            host.stream = None
            self.send_down(self.coordinator.disconnected(host.name, self.now))
            self.at(self.now + self.random.expovariate(3), self.connect, host)

    def partition(self, host):
        host.cut_until = min(self.now + self.random.expovariate(0.7), self.fault_seconds)

    def change_rows(self, host):
        host.table = host.source = self.draw_table()
        self.tell_of_rows(host)

    def draw_more(self, table):
        more = self.draw_table()
        if self.job.loss == "hinge" and self.random.random() < 0.3:
            more.target[more.numbers[:, 0] > 0] = NEW_CLASS
        return more

    def append_rows(self, host):
        more = self.draw_more(host.table)
        host.table, host.source = joined([host.table, more]), Appended(host.source, more)
        self.tell_of_rows(host)

    def tell_of_rows(self, host):
        for change in host.agent.replace_table(host.source):
            self.send(host, "up", change, self.now)

    def retrain(self):
        with suppress(InputError):  # It has not started yet.
            self.send_down(self.coordinator.retrain(self.now))

    def leave_out(self, host):
        if host.name in self.coordinator.devices:
            self.send_down(self.coordinator.leave_out(host.name, self.now))

    def readmit_everyone(self):
        for name, device in self.coordinator.devices.items():
            if device.status == "left-out":
                self.send_down(self.coordinator.readmit(name, self.now))

    def falsify(self, result, request, v, state):
        """Overstate a share of the dual, or understate a loss, by more than the local gap."""
        if not result.dual.size:
            result.dual = result.dual + 0.2
            return
        tau = request.sigma_prime.astype(float) * request.metric
        w = request.w.reshape(len(tau), -1) if request.w.size else 0
        u, chosen = w + tau[:, None] * result.delta_v, list(request.problems)
        if request.bits:
            u = state.centre[chosen, 0] + tau[:, None] * state.v[chosen, 0]
        gap = result.loss + np.vecdot(u, v[chosen]) - result.dual
        gap += 2 * np.linalg.norm(u, axis=1) * (result.residual if request.bits else 0)
        lie = gap + self.luck.choice([0.003, 0.03, 0.3])
        if self.luck.random() < 0.7:
            result.dual = result.dual + lie
        else:
            result.loss = result.loss - lie

    # Sleep

    def keep_rhythm(self, host):
        """Devices go on sleeping after the faults, until the fleet has converged."""
        if host.sleeps is None:
            may_sleep = self.longest_nap > 0 and not METHODS[self.job.method].simulated_only
            host.sleeps = may_sleep and self.naps.random() < 0.85
        if not host.sleeps or host.stream is None:
            return
        if host.visit != (host.agent, host.stream):
            host.visit = host.agent, host.stream
            for message in host.agent.begin_visit():
                self.send(host, "up", message, self.now)
        elif host.agent.visit is None and self.may_stay_awake():
            host.sleeps = False
        elif host.agent.visit is None:
            host.stream = None
            self.send_down(self.coordinator.disconnected(host.name, self.now))
            self.at(self.now + self.naps.uniform(0.5, 1) * self.longest_nap, self.connect, host)

    def may_stay_awake(self):
        return self.now > self.fault_seconds and self.coordinator.phase == "finished"

    # The network

    def connect(self, host):
        if host.stream is None:
            host.stream = next(self.ids)
            self.send(host, "up", host.agent.hello(), self.now)

    def send_down(self, sends):
        for name, message in pairs(sends):
            assert not isinstance(message, Goodbye), message
            self.send(self.hosts[name], "down", message, self.now)

    def note_version(self, host, message):
        version = host.agent.holder.data.data_version
        rows = version.rows.last(len(version.rows)) if version else host.table
        self.tables[message.data_version] = rows

    def send(self, host, way, message, time):
        if isinstance(message, Hello | DataAppended):
            self.note_version(host, message)
        if host.stream is None:
            return
        arrive = self.arrive_up if way == "up" else self.arrive_down
        time = max(time + self.random.expovariate(200), host.in_order[way] + 1e-9)
        if not isinstance(message, UNRELIABLE):
            host.in_order[way] = time = max(time, host.cut_until)
            self.at(time, arrive, host, host.stream, encode(message))
        elif self.now >= self.fault_seconds:
            self.at(time, arrive, host, host.stream, encode(message))
        elif self.now >= host.cut_until:
            copies = self.random.choices([0, 1, 2, 3], [self.loss, 0.7, 0.15, 0.05])[0]
            for _ in range(copies):
                # Copies of requests and results may even turn up on a later stream.
                stream = host.stream if isinstance(message, EvaluateRequest) else None
                delay = self.random.expovariate(3) * (self.random.random() < 0.15)
                self.at(time + delay, arrive, host, stream, encode(message))

    def arrive_up(self, host, stream, data):
        if host.stream is not None and stream in (None, host.stream):
            self.send_down(self.coordinator.receive(host.name, decode_uplink(data), self.now))

    def arrive_down(self, host, stream, data):
        if host.stream is None or stream not in (None, host.stream):
            return
        meter = FlopMeter(host.speed)
        answers = host.agent.receive(message := decode_downlink(data), meter)
        for answer in answers:
            if isinstance(answer, FitResult):
                client, update = host.agent.holder.seat.client, answer.payload
                version = host.agent.holder.data.data_version
                table = joined([version.dataset.table, *version.appended])
                state = client.states.held[0][update.state]
                rows = among_classes(table, client.examples.schema.classes)
                self.true_v[update.state] = v = state.alpha @ design(rows)
                if self.now < self.fault_seconds and self.luck.random() < self.lies:
                    self.falsify(update, message.payload, v, state)
            self.send(host, "up", answer, self.now + meter.elapsed())

    # What must hold

    def check_safety(self):
        coordinator = self.coordinator
        if coordinator.training is None:
            return
        strategy = coordinator.training.strategy
        for row, base in enumerate(strategy.bases):
            for number, problem in enumerate(strategy.optimizer.problems):
                held = problem.v[row]
                if base and (held.any() or not np.isnan(problem.share[row])):
                    wanted = self.true_v[base][number]
                    apart = np.linalg.norm(held - wanted) - problem.residual[row]
                    assert apart <= 1e-5, "v is not the device's X'α"
                else:
                    assert not held.any(), "v is not zero before the device's first reply"
        primal, dual, gap = coordinator.bounds()
        if strategy.stage.final and gap is not None:
            value, least = self.judge(strategy.model())
            assert math.isclose(primal, value, rel_tol=1e-6), "the primal is not the model's"
            assert dual <= least * (1 + 1e-5) + 1e-7, "the dual exceeds the optimum"
            self.checks += 1

    def judge(self, model):
        """Its objective on the rows that the coordinator has accepted, and their optimum."""
        job, classes = self.coordinator.job, model.schema.classes
        versions = [self.coordinator.devices[name].data_version for name in model.devices]
        fleet = dict(zip(model.devices, map(self.tables.get, versions), strict=True))
        problems, key = problems_of(fleet, classes), (job.lam, job.ridge, classes, *versions)
        if key not in self.optima:
            self.optima[key] = sum(least_objective(each, job) for each in problems)
        values = (objective(each, job, model.weights[:, k]) for k, each in enumerate(problems))
        return sum(values), self.optima[key]

    def check_outcome(self):
        coordinator = self.coordinator
        assert coordinator.phase == "finished" and coordinator.converged, "it did not converge"
        model = self.check_delivered()
        for name in model.devices:
            host = self.hosts[name]
            trained = self.tables[coordinator.devices[name].data_version]
            # A device whose rows have shrunk withholds its newest from a model that is on trial.
            used = host.table.numbers[slice(*host.agent.holder.champion.span())]
            assert np.array_equal(trained.numbers, used), f"{name} has rows waiting"
        new = sum((host.table.target == NEW_CLASS).sum() for host in self.hosts.values())
        declined = "earlier settings stay" in coordinator.monitor.outcome
        assert new < 3 or declined or str(NEW_CLASS) in model.schema.classes, "a class is left out"
        reached, least = self.judge(model)
        assert reached <= least * (1 + 1.2e-4) + 1e-7, "it ended above the optimum"

    def is_held_back(self, name):
        """As a newcomer is that has few classes, and under half of a usual member's rows."""
        rows = [len(host.table) for host in self.hosts.values()]
        has_few = 2 * len(self.hosts[name].table) < max(rows)
        return has_few and self.coordinator.devices[name].status == "held-back"

    def check_delivered(self, tolerance=1e-5):
        """Each device and the coordinator use the trained model, unless the device has declined it.
        Returns that model."""
        trained, in_use = self.coordinator.training.model(), self.coordinator.model()
        members = {name for name in self.hosts if not self.is_held_back(name)}
        assert set(trained.devices) == set(in_use.devices) == members, "a device is missing"
        for name, host in self.hosts.items():
            assert host.agent.model, f"{name} has no model"
            if name in members and not self.coordinator.devices[name].scores.declined:
                for model in (host.agent.model, in_use.of(name)):
                    weights = model.weights_of(name), trained.weights_of(name)
                    assert np.allclose(*weights, rtol=0, atol=tolerance), f"{name}'s model is stale"
        return trained

    def run(self):
        self.at(self.fault_seconds, self.readmit_everyone)
        while True:
            wake_at = max(self.coordinator.wake_at, self.now)
            next_event = self.events[0][0] if self.events else math.inf
            if min(wake_at, next_event) > self.fault_seconds + RECOVERY_SECONDS:
                return self.check_outcome()
            if next_event <= wake_at:
                self.now, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
                if action == self.arrive_down:
                    self.keep_rhythm(arguments[0])
                if action not in (self.arrive_up, self.arrive_down):
                    self.check_safety()
            else:
                self.now = wake_at
                self.send_down(self.coordinator.tick(self.now))
                self.check_safety()


def freely_appended():
    """These tables are so small that any rows would be more than the usual share."""
    return patch.object(local_dataset, "MOST_APPENDED", 2.0)


def run_fault_plan(seed):
    """Run one fault plan, and return how many proven gaps were checked on the way."""
    plan = FaultPlan(seed)
    try:
        # Half of the plans have their short vectors quantised, as long ones are.
        with patch.object(dual, "_FEWEST_QUANTISED", seed % 2 * 64), freely_appended():
            plan.run()
    except Exception as error:
        error.add_note(f"seed {seed}, at {plan.now:.3f} s, round {plan.coordinator.round}")
        raise
    return plan.checks


if __name__ == "__main__":
    logging.disable()
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    print(
        f"{len(seeds)} seeds passed, with {sum(map(run_fault_plan, seeds)):,} proven gaps checked"
    )

"""The things that happen to a fleet in a month, at random, with three rules checked throughout.

1. No model is taken away, or replaced by one that is clearly worse on fresh rows.
2. Rows that were accepted are stored once, and a state folder always opens again.
3. An agent that has had a model goes on.

`python -m support.mishaps METHOD FIRST LAST`, in the tests folder, runs a range of seeds by hand.
"""

import logging
import random
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.job import Job
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.private.noise import Noise
from fedmocha.methods.trees import strategy as trees
from fedmocha.protocol.messages import EvaluateRequest
from fedmocha.protos.codec import decode_downlink
from support.chaos import TIMING, FaultPlan, as_stored
from support.field import ADDED_COLUMN, COLUMNS, TARGETS, FieldHost, Truth
from support.forests import error_of

METHODS = ("dual", "minibatch", "private", "trees")
DIRECTION = np.array([1.2, -0.8, 0.5, 0.25])
ROWS = 150
"""That a device starts with. The noise is that of an error which is measured on so many."""
_SECONDS_BETWEEN_LOOKS, _LOOKS = 0.05, 6


def is_clearly_worse(error, before, classes):
    """By a tenth, and by three standard errors of a difference on top of that."""
    variance = max(before * (1 - before), 2 / ROWS) if classes else before**2 / 2
    return error > 1.1 * before + 3 * (2 * variance / ROWS) ** 0.5


class MishapPlan(FaultPlan):
    fault_seconds, timing = 20.0, replace(TIMING, forget_after=4.0)

    def __init__(self, seed, method, folder):
        self.method, self.folder, self.story = method, folder, []
        self.best, self.seen = {}, {}
        """By where a device's model is and the device's name: its least error, and that model."""
        self.spent, self.saved = {}, None
        super().__init__(seed)
        self.loss = self.random.choice([0, 0, 0.1])

    def draw_job(self):
        pick = self.random.choice
        self.kind = pick(list(TARGETS))
        if self.method == "private":
            return Job(epsilon=pick([3.0, 10.0]))
        if self.method == "trees":
            return Job(model="trees")
        # Those that wait for every device need a deadline where messages get lost.
        baseline = Job(lam=1e-3, regularizer="mean", deadline=0.1, max_rounds=60)
        if self.method == "minibatch":
            return replace(
                baseline, method=pick(["minibatch-sdca", "minibatch-sgd"]), max_rounds=30
            )
        papers = replace(baseline, method=pick(["mocha", "cocoa"]))
        return pick([Job(), Job(), Job(lam=1e-3), Job(lam=1e-3, test_fraction=0.2), papers])

    def join(self):
        name, options = f"d{len(self.hosts)}", {}
        if self.job.epsilon:
            columns = {name: {"range": [-5, 5]} for name in COLUMNS} | {"label": TARGETS[self.kind]}
            options = {"epsilon": self.job.epsilon, "columns": columns}
        elif self.random.random() < 0.15:
            options = {"max_rows": ROWS + 30}  # As one that has outgrown its memory.
        feed = self.random.choice(["file", "file", "file", "folder", "program"])
        if feed == "program":
            options.pop("max_rows", None)
        speed = self.random.choice([3e9, 3e9, 3e9, 3e7])
        truth = Truth(self.kind, DIRECTION, self.numbers)
        host = self.hosts[name] = FieldHost(name, self.folder / name, truth, feed, speed, options)
        if feed == "program":
            host.start()
            host.add(host.unlabelled, labels=[None])
            host.log(ROWS)
            host.look()
        else:
            host.log(ROWS)
            host.start()
        self.at(self.now + self.random.random() / 10, self.connect, host)
        if self.random.random() < 0.15:  # It is still reading its rows when the others start.
            self.at(0.11, setattr, host, "cut_until", 1.5)

    def plan_faults(self):
        for _ in range(self.random.randint(3, 7)):
            self.at(self.random.uniform(2, self.fault_seconds - 6), self.strike)
        for second in range(1, int(self.fault_seconds), 4):
            self.at(second + self.random.random(), self.back_up)

    # Mishaps. Each yields the seconds until its next step.

    def strike(self):
        host = self.random.choice(list(self.hosts.values()))
        mishaps = [self.rows_come, self.absence, self.idle_retraining, self.upgrade]
        mishaps += [self.coordinator_restart, self.change_of_meaning, self.added_column]
        mishaps += {
            "file": [self.rotation, self.rotation, self.slow_rewrite, self.no_file, self.bad_line],
            "folder": [self.bad_line, self.rows_come],
            "program": [self.replay, self.replay, self.other_spelling],
        }[host.feed]
        mishap = self.random.choice(mishaps)
        if not host.occupied and host.agent.model:
            self.story.append(f"{self.now:.2f} s: {mishap.__name__}, {host.name} ({host.feed})")
            host.occupied = True
            self.go_on(host, mishap(host))

    def go_on(self, host, steps):
        seconds = next(steps, None)
        self.watch(host)
        if seconds is None:
            host.occupied = False
        else:
            self.at(self.now + seconds, self.go_on, host, steps)

    def watch(self, host):
        for number in range(_LOOKS):
            self.at(self.now + number * _SECONDS_BETWEEN_LOOKS, self.look, host)

    def look(self, host):
        for message in host.look():
            self.send(host, "up", message, self.now)

    def switch_off(self, host):
        self.break_stream(host)
        if self.random.random() < 0.5:
            host.back_up()
        host.stop()

    def switch_on(self, host):
        host.start()
        self.look(host)
        self.connect(host)

    def rows_come(self, host):
        for _ in range(self.random.randint(1, 2)):
            host.log(self.random.choice([3, 12, 40]))
            yield self.random.expovariate(2)

    def rotation(self, host):
        if stopped := self.random.random() < 0.3:
            self.switch_off(host)
        host.log(self.random.choice([1, 20]))  # The agent has had no look at these.
        host.rotate(copy=self.random.random() < 0.5, packed=self.random.random() < 0.3)
        yield self.random.choice([0, 0.5])
        host.log(self.random.choice([2, 15]))
        if stopped:
            self.switch_on(host)

    def slow_rewrite(self, host):
        yield 0.4  # A row that is deleted before any look at it is not the device's.
        text = host.live_text()
        cuts = sorted(int(len(text) * self.random.random() ** 2) for _ in range(3))
        host.write("", "w")
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            host.write(text[start:end])
            yield self.random.choice([0.1, 0.9])

    def no_file(self, host):
        if at_boot := self.random.random() < 0.5:
            self.switch_off(host)
        hidden = host.file.rename(host.folder / "unmounted")
        if at_boot:
            self.switch_on(host)
        yield self.random.uniform(0.2, 3)
        hidden.rename(host.file)

    def bad_line(self, host):
        host.write("1,2\n")
        yield 0.6
        host.write(host.live_text(), "w")

    def replay(self, host):
        self.switch_off(host)
        self.switch_on(host)
        host.add(host.unlabelled, labels=[None])
        for chunk in np.array_split(host.rows, self.random.choice([1, 3, 7])):
            host.add(chunk)
            yield 0.02
        host.log(12)

    def other_spelling(self, host):
        host.log(12, str.capitalize)
        yield 0.3
        self.switch_off(host)
        self.switch_on(host)

    def absence(self, host):
        """The others may be told to retrain meanwhile, however few they are."""
        self.switch_off(host)
        yield self.random.random()
        self.retrain()
        yield self.random.uniform(0.5, 5)
        self.switch_on(host)

    def idle_retraining(self, _):
        self.retrain()
        yield 0

    def upgrade(self, host):
        """The two cannot talk until both have been started again on their folders."""
        self.switch_off(host)
        host.start()
        host.barred = True
        yield self.random.uniform(0.5, 2)
        self.crash_coordinator()
        host.barred = False
        self.connect(host)

    def coordinator_restart(self, _):
        if self.random.random() < 0.2:  # Its folder is lost, and its own models with that.
            self.saved = None
            self.best = {key: each for key, each in self.best.items() if key[0] == "device"}
            self.story.append("its state was lost")
            self.crash_coordinator(save=False)
        else:
            self.crash_coordinator()
        yield 0

    def added_column(self, _):
        others = [each for each in self.hosts.values() if each.feed != "file"]
        busy = sum(each.occupied for each in self.hosts.values()) > 1
        # The baselines share too little to learn a column that a device has in a few rows only.
        sparse = self.job.max_rounds and min(each.in_file for each in self.hosts.values()) < ROWS
        if not (self.job.epsilon or busy or others or sparse):
            for host in self.hosts.values():
                host.columns, host.has_header = (*COLUMNS, ADDED_COLUMN), True
                host.write(host.live_text(), "w")
                self.watch(host)
        yield 0

    def change_of_meaning(self, host):
        if any(hasattr(each, "well") for each in self.hosts.values()):
            return
        host.well = self.error(host.agent.model, host)
        host.truth.change_meaning()
        self.forgive(host)
        for _ in range(chunks := self.random.choice([1, 4])):
            host.log(500 // chunks)
            yield 1.0

    def forgive(self, *hosts):
        names = [host.name for host in hosts]
        self.best = {key: np.inf if key[1] in names else each for key, each in self.best.items()}
        self.seen = {key: each for key, each in self.seen.items() if key[1] not in names}

    def back_up(self):
        self.saved = as_stored(self.coordinator.snapshot())
        for host in self.hosts.values():
            host.back_up()

    def crash_coordinator(self, save=True):
        """Its checkpoint and its `model.npz` are written together."""
        if save:
            self.saved = as_stored(self.coordinator.snapshot())
        for host in self.hosts.values():
            self.break_stream(host)
        self.coordinator = self.new_coordinator(self.saved)

    def retrain(self):
        with suppress(InputError):  # It has not started yet.
            self.send_down(self.coordinator.retrain(self.now))

    # The network

    def connect(self, host):
        if host.device and not host.barred:
            super().connect(host)

    def note_version(self, host, message):
        pass

    def arrive_down(self, host, stream, data):
        if host.stream is None or stream not in (None, host.stream):
            return
        meter, message = FlopMeter(host.speed), decode_downlink(data)
        try:
            answers = host.agent.receive(message, meter)
        except PeerError:
            # Only here can a short model be overtaken by the requests for another forest.
            assert isinstance(message, EvaluateRequest) and not message.payload.bin_edges
            return
        for answer in answers:
            self.send(host, "up", answer, self.now + meter.elapsed())
        self.check_device(host)

    # What must hold

    def error(self, model, host):
        return error_of(model, host.truth.fresh, host.name)

    def check_model(self, where, host, model):
        key = where, host.name
        if model is None or host.name not in model.positions:
            assert key not in self.best, f"{host.name}'s model on the {where} was taken away"
        elif model is not self.seen.get(key):
            error, before = self.error(model, host), self.best.get(key, np.inf)
            # A model that is wrong for the rows that now come has nothing to lose.
            assert not is_clearly_worse(error, before, self.kind != "quantity") or (
                before > 2 * getattr(host, "well", np.inf)
            ), f"{host.name}'s model on the {where} got worse: {before:.3f} to {error:.3f}"
            self.best[key], self.seen[key] = min(error, before), model
            self.checks += 1

    def check_device(self, host):
        self.check_model("device", host, host.agent.model)
        if self.job.epsilon:
            ledger = host.agent.holder.account.ledger
            for row in ledger.batch[ledger.carried :].tolist():
                first = self.spent.setdefault(row, ledger.number)
                assert first == ledger.number, f"{host.name} has spent a row twice"

    def check_safety(self):
        for host in self.hosts.values():
            if host.device:
                self.check_model("device", host, host.agent.model)
            if self.coordinator.champion.settled:
                self.check_model("coordinator", host, self.coordinator.model())

    def check_outcome(self):
        coordinator = self.coordinator
        assert coordinator.phase == "finished", "it did not finish"
        # Spent budgets cannot make up for a lost folder, and rounds may run out without a device.
        if not (self.job.max_rounds or (self.job.epsilon and "its state was lost" in self.story)):
            assert set(coordinator.model().devices) == set(self.hosts), "a device is missing"
        for name, host in self.hosts.items():
            self.check_rows(host)
            online = coordinator.devices[name].online
            assert not (online and online.trouble), f"{name} is still said to be in trouble"
            error = self.error(host.agent.model, host)
            if hasattr(host, "well"):
                self.check_recovery(host, error)
            elif self.method != "minibatch":
                assert error < (0.9 if self.kind == "quantity" else 0.4), f"{name} learned little"

    def check_rows(self, host):
        holder = host.agent.holder
        table = holder.account.rows.rows if self.job.epsilon else holder.data.rows.last(10**6)
        wanted = host.rows[-host.options.get("max_rows", 0) :, 0].clip(-5, 5)
        found = table.column("fa").clip(-5, 5)
        assert len(found) == len(wanted), f"{host.name} has {len(found)} of {len(wanted)} rows"
        assert np.allclose(found, wanted), f"{host.name} has other rows than it was given"

    def check_recovery(self, host, error):
        if self.method != "minibatch":  # Which never gets near its optimum here.
            worse = is_clearly_worse(error, 2 * host.well / 1.1, self.kind != "quantity")
            assert not worse, f"{host.name} has not relearned: {host.well:.3f} to {error:.3f}"


def run_mishaps(method, seed):
    """Run one plan, and return how many models were checked on the way."""
    chance = random.Random(seed)
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with (
        tempfile.TemporaryDirectory(dir=memory) as folder,
        patch("secrets.randbits", chance.getrandbits),
        patch("secrets.token_bytes", chance.randbytes),
        patch("fedmocha.methods.private.holder.Noise", lambda _: Noise(chance.randbytes)),
        patch.object(trees, "MOST_TUNED_TREES", 120),
    ):
        plan = MishapPlan(seed, method, Path(folder))
        try:
            plan.run()
        except Exception as error:
            error.add_note(f"seed {seed}, at {plan.now:.3f} s, round {plan.coordinator.round}")
            error.add_note("\n".join(plan.story))
            raise
        finally:
            for host in plan.hosts.values():
                if host.device:
                    host.device.close()
    return plan.checks


if __name__ == "__main__":
    logging.disable()
    method, first, last = sys.argv[1:]
    seeds = range(int(first), int(last) + 1)
    checks = sum(run_mishaps(method, seed) for seed in seeds)
    print(f"{len(seeds)} seeds passed, with {checks:,} models checked")

"""The noise, the accounting and the ledger, and an audit by a coordinator that lies."""

import random
from dataclasses import replace

import numpy as np
import opendp.prelude as dp
import pandas as pd
import pytest
from scipy import optimize, special, stats

from fedmocha.core.errors import FedmochaError, InputError, PeerError
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.private import mechanism
from fedmocha.methods.private.budget import STEPS, Budget, score_sum, sums_of
from fedmocha.methods.private.frames import first_frame
from fedmocha.methods.private.ledger import Ledger
from fedmocha.methods.private.noise import Noise
from fedmocha.protocol.messages import (
    EvaluateRequest,
    FitResult,
    PullData,
)
from fedmocha.protocol.outline import Welcome
from fedmocha.protos.codec import encode
from fedmocha.tables.arrays import table_of
from fedmocha.tables.declarations import private_columns
from support.private import SETUP, TARGETS, Interrogation, declared, draw, request_for

ODD_ROWS = {
    "extreme": [1e300, -1e300, 4.0],
    "empty": [np.nan, np.nan, np.nan],
    "infinite": [np.inf, 3.0, -np.inf],
}


@pytest.mark.parametrize("sigma", [1, 3, 200])
def test_the_noise_has_the_discrete_gaussians_chances(sigma):
    z = Noise(random.Random(sigma).randbytes).gaussian(sigma, 200_000)
    values = np.arange(-3 * sigma, 3 * sigma + 1)
    seen = np.bincount(z[abs(z) <= 3 * sigma] + 3 * sigma, minlength=len(values))
    chances = np.exp(-(values**2) / (2 * sigma**2))
    assert stats.chisquare(seen, chances / chances.sum() * seen.sum()).pvalue > 0.001
    assert z.std() == pytest.approx(sigma, rel=0.01)


def test_wide_noise_is_normal_down_to_its_last_bit():
    z = Noise(random.Random(0).randbytes).gaussian(sigma := 3 * 2**36 + 1, 100_000)
    assert stats.kstest(z / sigma, "norm").pvalue > 0.001
    assert stats.chisquare(np.bincount(z % 16)).pvalue > 0.001


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-7), (1, 1e-7), (6, 1e-3), (30, 1e-12)])
def test_the_accounting_agrees_with_opendp(epsilon, delta):
    dp.enable_features("contrib")
    budget, spent, measurements = Budget(epsilon, delta), 0.0, []
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    for step in range(STEPS):
        score = [score_sum(1, regression=True)] * (step == STEPS - 1)
        for each in sums_of(step, 10, 1, regression=True) + score:
            measurements.append(dp.m.make_gaussian(*space, (2 * budget.rho * each.share) ** -0.5))
            spent += each.share
        if step in (0, 2, 12, STEPS - 1):
            profile = dp.c.make_zCDP_to_approxDP(dp.c.make_composition(measurements)).map(1)
            assert profile.epsilon(delta) == pytest.approx(budget.epsilon_after(spent), rel=1e-4)
    assert spent == pytest.approx(1)


def neighbours(kind, odd):
    x, y = draw(kind, 30)
    return declared(kind, x, y), declared(
        kind, np.insert(x, 7, ODD_ROWS[odd], 0), np.insert(y, 7, 1)
    )


def hostile(seed):
    """A frame and weights of any size, finite or not."""
    numbers = np.random.default_rng(seed)

    def wild(count):
        values = numbers.normal(size=count) * 10.0 ** numbers.choice(
            [-30, 0, 0, 0, 0, 6, 30], count
        )
        return np.float32(np.where(numbers.random(count) < 0.03, np.nan, values))

    names = {"centre": 3, "scale": 3, "basis": 8, "gains": 2}
    frame = replace(first_frame(3, float(wild(1)[0])), **{k: wild(n) for k, n in names.items()})
    return {"frame": frame, "w": wild(12)}


@pytest.mark.parametrize("odd", ODD_ROWS)
@pytest.mark.parametrize("kind", TARGETS)
def test_no_row_moves_the_sums_by_more_than_the_noise_pays_for(no_noise, kind, odd):
    for seed in range(6):
        sums = []
        for table in neighbours(kind, odd):
            no_noise.clear()
            device = Interrogation(table)
            asked = ({} if seed == 0 else hostile(100 * seed + step) for step in range(STEPS))
            sums.append(
                np.concatenate([device.ask(s, **how).values for s, how in enumerate(asked)])
            )
        moved = np.subtract(*sums, dtype=float) * mechanism._GRID**2
        rho = np.sum((moved / no_noise) ** 2) / 2
        assert np.isfinite(sums).all() and rho <= device.budget.rho * (1 + 1e-4)


def transcript(table, seed):
    """Every step, asked for so that the odd row pulls with all it has; then again; then again after
    restarts; and then as a new batch."""
    device, values = Interrogation(table, seed=seed), []
    for turn in range(20):
        if turn % 4 == 0:
            device.restart()
        values += (device.ask(step, w=[0, 0, 0, -1e3]).values for step in range(3, STEPS))
    values.append(device.ask(3, batch=1, w=[0, 0, 0, -1e3]).values)
    return np.concatenate(values)


def measured_epsilon(monkeypatch, odd, trials=10):
    """A lower bound, from how far apart the best linear test finds the two tables."""
    tables = neighbours("two", odd)
    with monkeypatch.context() as patch:
        patch.setattr(Noise, "gaussian", lambda _, sigma, count: np.zeros(count, int))
        direction = transcript(tables[1], 0) - transcript(tables[0], 0).astype(float)
    seeds = np.arange(2 * trials).reshape(2, -1).tolist()
    without, present = (
        np.array([transcript(table, seed) @ direction for seed in own])
        for table, own in zip(tables, seeds, strict=True)
    )
    mu = (present.mean() - without.mean()) / np.sqrt(
        (present.var(ddof=1) + without.var(ddof=1)) / 2
    )
    mu = min(mu - 2 * np.sqrt(2 / trials + mu**2 / (4 * trials)), 30)

    def delta(epsilon):
        return special.ndtr(mu / 2 - epsilon / mu) - np.exp(
            epsilon + special.log_ndtr(-mu / 2 - epsilon / mu)
        )

    return optimize.brentq(lambda epsilon: delta(epsilon) - 1e-7, 0, 1e3)


@pytest.mark.parametrize("odd", ODD_ROWS)
def test_the_audit_finds_no_more_than_the_stated_epsilon(monkeypatch, odd):
    assert 3 < measured_epsilon(monkeypatch, odd) <= 20


def no_clipping(monkeypatch):
    monkeypatch.setattr(
        mechanism, "on_grid", lambda v: np.trunc(np.nan_to_num(v) * mechanism._GRID)
    )


def fresh_noise_on_a_retry(monkeypatch):
    ask = Interrogation.ask

    def forgetful(self, step, **how):
        ledger = self.agent.holder.account.ledger
        if step in ledger.sent:
            sent = {k: v for k, v in ledger.sent.items() if k != step}
            self.agent.holder.account.ledger = replace(ledger, sent=sent, spent=0.0)
        return ask(self, step, **how)

    monkeypatch.setattr(Interrogation, "ask", forgetful)


def ledger_lost_at_a_restart(monkeypatch):
    monkeypatch.setattr(Ledger, "restore", lambda saved: Ledger())


@pytest.mark.parametrize("plant", [no_clipping, fresh_noise_on_a_retry, ledger_lost_at_a_restart])
def test_the_audit_catches_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    assert measured_epsilon(monkeypatch, "extreme") > 20


@pytest.mark.parametrize("kind", TARGETS)
def test_no_other_field_depends_on_the_rows(kind):
    streams = set()
    x, y = draw(kind, 200, 1)
    for table in (
        *neighbours(kind, "empty"),
        declared(kind, x, y),
        declared(kind, x[:1] * 0, y[:1]),
    ):
        device = Interrogation(table, epsilon=1.0)
        for batch in (0, 1):
            for step in (*range(STEPS), 5, -1):
                device.ask(step, batch)
            assert device.agent.replace_table(table.take(np.zeros(len(table) + 3, int))) == []
            assert device.agent.cannot_read(InputError("row 3")) == device.say(PullData()) == []
        weights = np.ones(12 if kind == "three" else 4, np.float32)
        device.say(EvaluateRequest(1, 1, LinearWeights(weights), challenge=True))
        for message in device.sent:
            if isinstance(message, FitResult):
                message.payload = replace(
                    message.payload, values=np.zeros_like(message.payload.values)
                )
        streams.add(b"".join(map(encode, device.sent)))
    assert len(streams) == 1


def test_each_row_is_in_one_batch_however_the_table_changes(no_noise):
    x, y = draw("two", 100)
    device = Interrogation(declared("two", x[:40], y[:40]))
    assert device.count(0) == 40
    for batch, (order, scale, new) in enumerate(
        [(np.r_[:50], 1, 10), (np.r_[:50], 1.1, 0), (np.r_[55:0:-1], 1, 0), (np.r_[:70], 1, 14)], 1
    ):
        device.table = declared("two", x[order] * scale, y[order])
        device.restart()
        assert device.count(batch) == new
    assert device.ask(4, batch=2).step == -1


def test_rows_that_come_during_a_batch_wait_for_the_next(no_noise):
    x, y = draw("two", 60)
    device, undisturbed = (Interrogation(declared("two", x[:40], y[:40])) for _ in "ab")
    assert device.count(0) == 40
    device.table = declared("two", x, y)
    device.restart()
    assert np.array_equal(device.ask(3).values, undisturbed.ask(3).values)


def test_nothing_is_sent_that_could_not_be_recorded(no_noise):
    device = Interrogation(declared("two", *draw("two", 20)))

    def full(_):
        raise FedmochaError("no space left")

    device.agent.holder.account.record = full
    for _ in range(2):
        with pytest.raises(FedmochaError, match="no space"):
            device.ask(0)
    assert not any(isinstance(each, FitResult) for each in device.sent)


def test_a_budget_that_is_lowered_or_spent_on_another_job_is_not_spent_again(caplog):
    device = Interrogation(declared("two", *draw("two", 20)), epsilon=2.0)
    assert device.ask(0).epsilon == 2.0
    device.budget = Budget(0.1, 1e-7)
    device.restart()
    assert device.ask(3).exhausted and device.ask(0).step == 0
    device.say(replace(device.schema, means=device.schema.means + 1))
    device.say(SETUP)
    assert device.ask(0).exhausted and "keeps its model" in caplog.text


def test_a_job_that_is_not_private_is_refused():
    device = Interrogation(declared("two", *draw("two", 20)))
    with pytest.raises(PeerError, match="does not fit"):
        device.say(request_for(None))
    with pytest.raises(PeerError, match="not a private one"):
        device.say(replace(SETUP, method="splitting"))
    with pytest.raises(InputError, match="not private"):
        device.say(Welcome(0, 0.0, None, "auto", True, True))


def test_a_window_is_a_slot_of_the_clock_and_is_spent_once(no_noise):
    times = 1.7e9 + np.arange(1000) / 10
    frame = pd.DataFrame({"at": times, "x": np.sin(times), "y": np.cos(times * 3)})
    columns = private_columns(
        {"at": {"kind": "time"}, "*": {"range": [-1, 1]}, "label": TARGETS["two"]}
    )

    def stream(rows):
        return table_of(frame.iloc[rows], np.arange(1000)[rows] // 500, columns=columns)

    whole, fewer = (
        Interrogation(stream(r), window="2s") for r in (np.r_[:610], np.r_[:40, 60:610])
    )
    assert (whole.count(0), fewer.count(0)) == (31, 30)
    assert np.linalg.norm(whole.ask(3).values - fewer.ask(3).values) <= 1 + 1e-5
    whole.table = stream(np.r_[:1000])
    whole.restart()
    assert whole.count(1) == 19
    whole.window = "4s"
    with pytest.raises(InputError, match="spent twice"):
        whole.restart()

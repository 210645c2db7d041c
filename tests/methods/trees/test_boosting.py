"""What the trees learn, what leaves a device, and what either side refuses."""

from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.plan.validation import block_scores
from fedmocha.core.errors import PeerError
from fedmocha.core.job import Job
from fedmocha.core.losses import make_loss, row_losses
from fedmocha.core.snapshot import nest
from fedmocha.data.table import Table
from fedmocha.device_agent.meter import FlopMeter
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.registry import METHODS
from fedmocha.methods.trees import strategy as strategy
from fedmocha.methods.trees.booster import routed, scores_of
from fedmocha.models.forest import HALF, LEAF, MOST_COLUMNS, bins_of
from fedmocha.protocol.messages import EvaluateRequest, FitRequest, FitResult
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from support.chaos import as_stored
from support.forests import (
    KINDS,
    assert_own_values,
    error_of,
    fleet_for,
    run_trees_fault_plan,
    table_for,
)
from support.tabletop import TIMING, Tabletop

JOB = Job(model="trees")
RANDOM = np.random.default_rng


@pytest.fixture(autouse=True)
def small_forests(monkeypatch):
    monkeypatch.setattr(strategy, "MOST_TUNED_TREES", 240)


def train(fleet, world=None, **options):
    return simulate(fleet, replace(JOB, **options), world or World.instant())


@pytest.mark.parametrize("drop", [0, 1 / 3])
@pytest.mark.parametrize("kind", KINDS)
def test_trees_learn_what_no_line_can(kind, drop):
    most, errors = 0.55 if kind == "quantity" else 0.06, []
    for seed in range(3 if drop else 1):
        done = train(fleet_for(kind), World(drop=drop), test_fraction=0.25, seed=seed)
        result = done.result()
        assert result["converged"] and result["gap"] is None and done.exit_status == 0
        fresh = error_of(done.model(), table_for(kind, RANDOM(9), 300), "d0")
        errors.append((result["test_error"], fresh))
    assert np.mean(errors, axis=0).max() < most


def test_each_device_keeps_its_own_boundary():
    shifts = {f"d{t}": 0.4 * (-1) ** t for t in range(6)}
    fleet = {
        n: table_for("two", RANDOM(t), 200, shift=s) for t, (n, s) in enumerate(shifts.items())
    }
    model, fresh = train(fleet).model(), table_for("two", RANDOM(9), 400, shift=0.4)
    assert error_of(model, fresh, "d0") < 0.06 and error_of(model, fresh, "d1") > 0.5


def test_each_device_has_its_own_level_and_size():
    sizes = {f"d{t}": size for t, size in enumerate([1, 2, 4, 7, 10])}
    fleet = {n: table_for("quantity", RANDOM(s), 100, size=s) for n, s in sizes.items()}
    model = train(fleet).model()
    for name, size in sizes.items():
        assert error_of(model, table_for("quantity", RANDOM(0), 200, size=size), name) < 0.45 * size


@pytest.mark.parametrize("kind", ["two", "several"])
def test_a_device_predicts_a_class_that_it_never_labelled(kind):
    fleet, fresh = fleet_for(kind, 6), table_for(kind, RANDOM(9), 400)
    fleet["d0"] = fleet["d0"].take(np.flatnonzero(fleet["d0"].target != 1))
    assert error_of(train(fleet).model(), fresh.take(np.flatnonzero(fresh.target == 1)), "d0") < 0.1


def test_noise_stops_the_trees_early():
    random = RANDOM(1)
    fleet = {n: replace(t, target=random.normal(size=len(t))) for n, t in fleet_for("two").items()}
    done = train(fleet)
    assert done.converged and len(done.model().roots) == 100


@pytest.mark.parametrize("rows", [3, 8])
def test_devices_too_small_to_split_end_with_no_trees(rows):
    done = train(fleet_for("quantity", rows=rows))
    assert done.converged and not len(done.model().leaves)
    assert error_of(done.model(), table_for("quantity", RANDOM(9), 100), "d0") < 2


def test_of_a_wide_sparse_table_only_columns_worth_splitting_are_used():
    def table(seed):
        x = (RANDOM(seed).random((200, 3000)) < 0.04).astype(np.float32)
        x[:, 2500] = RANDOM(seed + 50).random(200) < 0.5
        return Table(sparse.csr_array(x), None, x[:, 2500].astype(float))

    model = train({f"d{t}": table(t) for t in range(3)}).model()
    assert len(model.bin_edges.columns) <= MOST_COLUMNS and error_of(model, table(9), "d0") == 0


@pytest.mark.parametrize("rounds", [12, 20])
def test_few_rounds_still_give_a_finished_forest(rounds):
    done = train(fleet_for("two"), max_rounds=rounds)
    assert done.converged and done.round <= rounds and done.result()["train_error"] < 0.06


def test_the_test_rows_play_no_part_in_their_own_score():
    random, fleet = RANDOM(0), fleet_for("two", rows=200)
    fleet = {name: replace(t, target=random.permutation(t.target)) for name, t in fleet.items()}
    assert train(fleet, test_fraction=0.5, split="random").result()["test_error"] > 0.42


@pytest.mark.parametrize("kind", KINDS)
def test_the_validation_score_is_the_linear_models_measure(kind):
    top = Tabletop(fleet_for(kind), replace(JOB, class_weight="balanced"))
    tuner = top.rounds(1).training.strategy
    top.rounds(6)
    (length, shrinkage), work = tuner._choice(), top.agents["d0"].holder.seat.client
    booster, held = work._boosters[0], ~work._used[0]
    guess, scores = booster.first_guess(), np.tile(booster.start, (len(held), 1)).T
    for batch in work._batches[:length]:
        trees = routed(work._bins, batch.leaves[0])
        values = booster.apply(
            trees, batch.shared[0], guess, tuner._shrinkages[shrinkage], FlopMeter(1)
        )
        scores += booster.scale * values[trees.found + trees.edges[:-1, None]].sum(axis=0).T
    losses = row_losses(make_loss(work.setup.loss, 1), scores, work._targets) * work._by_class
    mean = losses[held].sum() / len(held) * JOB.folds
    wanted = np.sqrt(2 * mean) if kind == "quantity" else mean
    assert length > 0 and block_scores(tuner.validation(0), tuner.setup)[0, 0] == pytest.approx(
        wanted, rel=1e-4
    )


def test_nothing_is_reported_of_fewer_than_five_rows():
    fleet, sent = fleet_for("several", 3) | {"small": table_for("several", RANDOM(9), 24)}, []
    top = Tabletop(fleet, JOB)
    top.tamper["small"] = lambda reply: sent.append(
        (reply, top.agents["small"].holder.seat.client._measured)
    )
    model, work = top.run().model(), top.agents["small"].holder.seat.client
    hidden = 0
    for reply, batch in sent:
        if reply.payload.sums and not reply.payload.validation.size:
            trees = routed(work._bins, batch.leaves[0])
            counts = np.bincount(
                (trees.found + trees.edges[:-1, None]).ravel(), None, trees.edges[-1]
            )
            sums = np.frombuffer(reply.payload.sums[0], HALF).reshape(len(counts), -1)
            assert not sums[counts < 5].any() and sums[counts >= 5].any()
            hidden += np.count_nonzero(counts % 5 * (counts < 5))
    assert hidden > 10
    # Its own values depart from the fleet's by one amount for five rows or more.
    trees = routed(work._bins, model.leaves)
    departures = (model.weights_of("small")[:, :-1].T - 0.1 * model.shared)[:, 0]
    for found, start in zip(trees.found, trees.edges, strict=False):
        own = departures[start + found.astype(int)]
        free = (abs(own) > 1e-3) & (
            abs(model.weights_of("small")[0, start + found.astype(int)]) < 0.39
        )
        assert ((abs(own[:, None] - own) < 1e-3).sum(axis=1)[free] >= 5).all()


def test_numpy_alone_scores_as_the_kernels_do():
    fleet = fleet_for("several")
    model, table = train(fleet).model(), fleet["d1"]
    bins = bins_of(model.transform.rows(table, None), model.bin_edges)
    wanted = scores_of(bins, model.leaves, model.weights_of("d1"))
    np.testing.assert_allclose(model.scores(table, "d1"), wanted, atol=1e-9)


def test_a_late_device_replays_the_forest_and_a_small_one_says_nothing():
    fleet, seen = fleet_for("quantity", 5), []
    top = Tabletop({name: fleet[name] for name in ("d0", "d1", "d2")}, JOB)
    before = top.run().model()
    top.join("d3", fleet["d3"])
    top.join("d4", fleet["d4"], min_rows=500, observe=seen.append)
    model = top.run().model()
    assert top.coordinator.converged and np.array_equal(model.leaves, before.leaves)
    assert_own_values(model, fleet["d3"], "d3")
    assert "d4" not in model.devices and not any(isinstance(each, FitResult) for each in seen)
    assert error_of(top.agents["d4"].model, table_for("quantity", RANDOM(9), 200), "d4") < 0.45


def test_a_device_that_is_left_out_takes_its_part_of_the_forest_with_it():
    fleet = fleet_for("two", 3) | {"odd": table_for("two", RANDOM(9), 200)}
    fleet["odd"].numbers[:, 3] += 2 * fleet["odd"].target + 2
    top = Tabletop(fleet, replace(JOB, scale="none"))

    def highest():
        model = top.run().model()
        return model.bin_edges.thresholds[-1] / model.transform.factor[3] + model.transform.shift[3]

    assert highest() > 2
    top.post(top.coordinator.leave_out("odd", top.now))
    # The others keep their models meanwhile, even over a restart.
    kept, job = top.coordinator.model(), replace(JOB, scale="none")
    resumed = Coordinator(METHODS, job, 4, TIMING, 2, as_stored(top.rounds(3).snapshot())).model()
    assert resumed.devices == ("d0", "d1", "d2") and np.array_equal(resumed.weights, kept.weights)
    assert highest() < 1 and top.coordinator.converged


def reconnect(top, job, saved):
    top.coordinator = Coordinator(METHODS, job, 4, TIMING, 2, as_stored(saved))
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])


@pytest.mark.parametrize("restart", [None, "champion", "former"])
def test_the_old_forest_stays_in_use_until_the_new_one_is_whole(restart):
    top = Tabletop(fleet_for("two"), JOB, replace(TIMING, offer_every=0.0))
    old = top.run().model().without({"d3"})
    finished = copy(top.coordinator.training.strategy)
    top.post(top.coordinator.leave_out("d3", top.now))
    saved = top.rounds(3).snapshot()
    if restart == "former":  # As release 0.2.0 stored it.
        finished._keep(list(old.devices))
        del saved.values["incumbent"], saved.arrays["fit.regrowing"]
        saved.arrays.update(nest("fit", nest("former", finished.state())))
    if restart:
        reconnect(top, JOB, saved)
    rounds = 0
    while not top.coordinator.training.strategy.entered.any():
        assert np.array_equal(top.coordinator.model().weights, old.weights)
        assert top.coordinator.result()["trees"]["count"] == len(old.roots)
        assert all(np.array_equal(top.agents[n].model.leaves, old.leaves) for n in old.devices)
        top.rounds(1)
        rounds += 1
    new = top.run().model()
    assert rounds > 3 and top.coordinator.converged and new.devices == old.devices
    assert not np.array_equal(new.leaves, old.leaves)
    assert all(np.array_equal(top.agents[n].model.leaves, new.leaves) for n in old.devices)


@pytest.mark.parametrize("rounds", [1, 6, 17, 99])
def test_a_restarted_coordinator_goes_on_from_its_checkpoint(rounds):
    fleet = fleet_for("quantity")
    top = Tabletop(fleet, JOB)
    before = top.rounds(rounds)
    top.coordinator = Coordinator(METHODS, JOB, len(fleet), TIMING, 2, as_stored(before.snapshot()))
    assert top.coordinator.training.strategy._batches == before.training.strategy._batches
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])
    assert top.run().converged
    assert before.phase != "finished" or top.coordinator.round == before.round
    for name, table in fleet.items():
        assert_own_values(top.coordinator.model(), table, name)


def test_a_very_slow_device_gets_there_on_its_meter():
    fleet = fleet_for("two")
    done = train(fleet, World(slowdown={"d0": 3000}), deadline=0.05)
    assert done.converged and done.devices["d0"].timing.missed_rounds > 5
    assert_own_values(done.model(), fleet["d0"], "d0")


def filled(parts, value):
    return tuple(np.full(len(each) // 2, value, HALF).tobytes() for each in parts)


def leaves(*records):
    return (np.array(list(records), LEAF).tobytes(),)


LIES = {
    "NaN sums": lambda g: {"sums": filled(g.sums, np.nan)},
    "huge sums": lambda g: {"sums": filled(g.sums, 4000)},
    "negative curvature": lambda g: {"sums": filled(g.sums, -1)},
    "short sums": lambda g: {"sums": tuple(each[2:] for each in g.sums)},
    "unknown column": lambda g: {"trees": leaves((255, 0, 0), (0, 0, 900))},
    "unknown threshold": lambda g: {"trees": leaves((255, 0, 0), (0, 200, 0))},
    "later parent": lambda g: {"trees": leaves((255, 0, 0), (1, 0, 0))},
    "no root": lambda g: {"trees": leaves((0, 0, 0))},
    "many trees": lambda g: {"trees": leaves(*[(255, 0, 0)] * 21)},
    "huge values": lambda g: {"values": filled(g.values, 50)},
    "huge start": lambda g: {"starts": (1e12,) * len(g.starts)},
    "ahead": lambda g: {"reached": 119},
    "need": lambda g: {"need": np.inf},
    "sketch": lambda g: {"sketch": g.sketch and replace(g.sketch, points=g.sketch.points * np.inf)},
}


@pytest.mark.parametrize("lie", LIES)
def test_an_absurd_reply_is_rejected_and_harms_nobody(lie):
    top = Tabletop(fleet_for("quantity"), JOB)
    top.tamper["d0"] = lambda x: setattr(x, "payload", replace(x.payload, **LIES[lie](x.payload)))
    done = top.run()
    assert done.devices["d0"].last_error and done.phase == "finished"
    assert error_of(done.model(), table_for("quantity", RANDOM(9), 200), "d1") < 0.45


def tampered(asked, name, **changes):
    return {name: replace(getattr(asked, name), **changes)}


BAD_ORDERS = {
    "pull": lambda b: {"shrinkage": -1.0},
    "grow": lambda b: {"grow": 10**6},
    "reported": lambda b: {"reported": 99},
    "column": lambda b: tampered(b, "measure", trees=leaves((255, 0, 0), (0, 0, 900))),
    "trials": lambda b: tampered(b, "measure", trees=b.measure.trees * 2),
    "values": lambda b: {
        "settled": (replace(b.settled[0], shared=filled(b.settled[0].shared, 99)),)
    },
}


@pytest.mark.parametrize("fault", [*BAD_ORDERS, "grid", "linear", "offer"])
def test_a_malformed_request_is_refused(fault):
    top = Tabletop(fleet_for("two"), JOB)
    top.rounds(3)
    top.frozen.add("d0")
    top.rounds(1)
    order, bin_edges = top.unread["d0"][0], top.coordinator.training.strategy._bin_edges
    assert isinstance(order, FitRequest)
    if fault in BAD_ORDERS:
        bad = replace(order, payload=replace(order.payload, **BAD_ORDERS[fault](order.payload)))
    elif fault == "grid":
        bin_edges = replace(bin_edges, columns=(99, *bin_edges.columns[1:]))
        bad = replace(order, payload=replace(order.payload, bin_edges=bin_edges, after=7))
    elif fault == "linear":
        bad = replace(order, payload=None)
    else:
        bad = EvaluateRequest(1, order.stage, LinearWeights(np.zeros(0, np.float32)))
    with pytest.raises(PeerError):
        top.agents["d0"].receive(bad, FlopMeter(1e9))


@pytest.mark.parametrize("seed", range(16))
def test_the_forest_survives_random_faults(seed):
    run_trees_fault_plan(seed)

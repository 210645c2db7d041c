"""What a private device sends, and whether it answers, depends on its rows only through the noisy
sums, and a coordinator cannot choose which rows those are of."""

import random
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import Device, load_model
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.private import finish
from fedmocha.methods.private.budget import FIRST_GRADIENT
from fedmocha.methods.private.frames import first_frame
from fedmocha.methods.private.messages import Query
from fedmocha.preprocessing.schema import agree, outputs
from fedmocha.protocol.messages import (
    EvaluateRequest,
    EvaluateResult,
    FitResult,
    PullData,
    SchemaMismatch,
    VisitOver,
)
from fedmocha.protocol.outline import DeviceScaling, Features, LeftOut, Levels, Sentinel, TimeColumn
from fedmocha.protos.codec import decode_uplink, encode
from fedmocha.protos.invite import Invite
from support.private import SETUP, OnDisk, columns_for, draw, request_for, welcome
from support.streams import ADMISSION, hand_coordinator

NOTHING = np.empty(0, np.float32)
FEATURES = {
    "age": {"range": [18, 90]},
    "ward": {"values": ["east", "west", "7"]},
    "dose": {"range": [0, 10]},
    "smoker": {"values": ["Yes", "No"]},
}
TARGETS = {"salary": {"range": [0, 200_000]}, "class": {"values": ["ill", "well", "dead"]}}
ODD_CELLS = ["", "unknown", "a word", "1e300", "-inf", "nan", "7", "YES", "52000", "0", "True"]


def people(chance, target, count):
    return [
        {
            "age": chance.randint(18, 90),
            "ward": chance.choice(["east", "west"]),
            "dose": round(chance.uniform(0, 10), 3),
            "smoker": chance.choice(["Yes", "No"]),
            "label": chance.choice(["ill", "well"]) if target == "class" else 1000 * (20 + i),
        }
        for i in range(count)
    ]


def odd_person(chance, target):
    (row,) = people(chance, target, 1)
    row["label"] = chance.choice(["dead", "Ill", "other"] if target == "class" else [52_500, "x"])
    row |= {name: chance.choice(ODD_CELLS) for name in chance.sample(list(FEATURES), 2)}
    return dict(chance.sample(list(row.items()), len(row)))


def device_with(folder, route, target, rows, extra_key=False):
    columns = FEATURES | {"label": TARGETS[target]}
    frame = pd.DataFrame(rows, columns=list(columns))
    if route == "file":
        frame.to_csv(file := folder.with_suffix(".csv"), index=False)
        return OnDisk(folder, columns, file=file)
    device = OnDisk(folder, columns)
    if route == "frame":
        device.add(frame.drop(columns="label"), frame["label"])
    for row in rows if route == "dicts" else ():
        cells = {name: cell for name, cell in row.items() if name != "label"}
        device.add(cells | ({"note": "rare"} if extra_key and row is rows[0] else {}), row["label"])
    return device


def ill_meant_schema(chance, honest):
    labels = tuple(chance.sample(["52500", "21000", "22000", "ill", "well", "dead", "0"], 3))
    shares = {"class_shares": (1 / 3,) * 3}
    swapped = {"names": ("ward", "dose"), "text": (Levels("age", ("30", "52")),)}
    tricks = [
        {"classes": labels, **shares},
        {"classes": labels[:2], "class_shares": (0.5, 0.5)},
        {"classes": (f"not {labels[0]}", labels[0]), "class_shares": (0.5, 0.5)}
        | {"positive": labels[0]},
        {"classes": (), "class_shares": ()},
        swapped,
        {"names": ("label", "smoker"), "text": ()},
        {"text": (Levels("ward", ("7", "a word")),)},
        {"means": np.float32([1e15, -1e15]), "spreads": np.float32([1e-19, 0])},
        {"target_mean": 1e15, "target_spread": 0.0},
        {"sentinels": (Sentinel("age", 52.0),), "rare_labels": ("dead",)},
        {"left_out": (LeftOut("age", "counter"),), "optional": ("age",)},
        {"scaling": DeviceScaling((0,), (0.0,), (1e300,), 0.0, 1e300, ())},
        {"times": (TimeColumn(chance.choice(list(FEATURES)), (1, 0, 0, 0), 0.0, 0.0),)},
        {"window": "2s"},
    ]
    changes = {}
    for trick in chance.sample(tricks, chance.choice([0, 1, 1, 2])):
        changes |= trick
    return replace(honest, **changes)


def ill_meant_stream(chance, summary):
    """The messages of one stream."""
    positive = chance.choice([None] * 6 + ["52500", "dead", "other"])
    yield welcome(positive=positive, window=chance.choice([""] * 12 + ["2s"]))
    schema = ill_meant_schema(chance, agree({"d": summary}, "auto").schema)
    yield schema
    yield replace(SETUP, features=Features(chance.choice(["standard"] * 12 + ["none"])))
    inputs = len(schema.means) + sum(len(each.values) for each in schema.text)

    def numbers(count):
        sizes = [0, 1, 1, 1, -1, 1e-30, 1e30] + [np.nan, np.inf] * (chance.random() < 0.1)
        return np.float32([chance.choice(sizes) * chance.random() for _ in range(count)])

    for _ in range(8):
        weights = numbers(outputs(schema) * (inputs + 1))
        step, frame = chance.choice([-1, 0, 0, 0, 1, 2, 3, 9, 40]), first_frame(inputs, 1.0)
        if chance.random() < 0.5:
            frame = replace(frame, centre=numbers(inputs), scale=numbers(inputs))
        w = weights if step >= FIRST_GRADIENT else NOTHING
        query = Query(chance.choice([0] * 5 + [1]), step, frame, w)
        yield chance.choice(
            [request_for(query)] * 4
            + [
                EvaluateRequest(1, 1, LinearWeights(weights), challenge=True),
                PullData(),
                SchemaMismatch("no"),
            ]
        )


def interrogate(device, seed):
    """Everything but the noisy sums, with each stream's fate; and the counts among those sums."""
    chance, seen, counts = random.Random(seed), [], []
    device.begin()
    for _ in range(10):
        seen.append(encode(device.agent.hello()))
        try:
            for message in list(ill_meant_stream(chance, device.summary)):
                for answer in device.say(message):
                    if isinstance(answer, FitResult):
                        found = answer.payload
                        counts += [(found.batch, found.values[0])] if found.step == 0 else []
                        assert np.isfinite(found.values).all()
                        answer.payload = replace(found, values=np.zeros_like(found.values))
                    seen.append(encode(answer))
                if isinstance(message, EvaluateRequest):
                    seen.append(device.agent.model is None)
        except FedmochaError as error:
            seen.append((type(error), str(error)))
    return seen, counts


@pytest.mark.parametrize("route", ["file", "dicts", "frame"])
@pytest.mark.parametrize("seed", range(12))
def test_neighbouring_tables_give_the_same_streams(tmp_path, no_noise, seed, route):
    chance, target = random.Random(seed), list(TARGETS)[seed % 2]
    rows, found = people(chance, target, 12), []
    larger = rows.copy()
    larger.insert(chance.choice([0, 0, 5, 12]), odd_person(chance, target))
    for name, table in (("without", rows), ("with", larger)):
        with device_with(tmp_path / name, route, target, table, name == "with") as device:
            found.append(interrogate(device, seed))
    (without, counts), (present, more) = found
    assert without == present
    # Whatever was asked, the first batch has every row, and a later one has none.
    first = counts[0][0] if counts else None
    assert all(count == 12 * (batch == first) for batch, count in counts)
    assert all(0 <= one[1] - other[1] <= 1 for one, other in zip(more, counts, strict=True))


def test_the_ill_meant_streams_do_get_answers_and_refusals(tmp_path, no_noise):
    with device_with(tmp_path / "d", "file", "class", people(random.Random(0), "class", 12)) as d:
        seen, counts = interrogate(d, 1)
    assert counts and False in seen and sum(isinstance(each, tuple) for each in seen) >= 2


@pytest.mark.parametrize(
    "changes",
    [
        {"classes": ("21000", "99"), "class_shares": (0.5, 0.5)},
        {"names": ("ward", "dose"), "text": ()},
    ],
    ids=["salaries as classes", "a category as a number"],
)
def test_a_schema_that_is_not_as_declared_is_refused_before_any_row_is_read(tmp_path, changes):
    rows = people(random.Random(0), "salary", 12)
    with device_with(tmp_path / "d", "file", "salary", rows) as device:
        device.begin()
        device.say(replace(device.schema, **changes))
        with pytest.raises(InputError, match="declared"):
            device.say(SETUP)


def test_the_coordinator_may_set_only_a_declared_class_against_the_rest(tmp_path, no_noise):
    chance = random.Random(0)
    with device_with(tmp_path / "a", "file", "salary", people(chance, "salary", 12)) as device:
        device.agent.hello()
        with pytest.raises(InputError, match="positive='21000'"):
            device.say(welcome(positive="21000"))
    with device_with(tmp_path / "b", "file", "class", people(chance, "class", 12)) as device:
        device.begin(positive="ill")
        assert device.summary.classes == ("not ill", "ill") and device.count(0) == 12


@pytest.mark.parametrize("odd", [{"hiv": 1}, {"age": "old"}], ids=["a key", "a word"])
def test_one_added_row_changes_nothing_of_the_summary(tmp_path, odd):
    columns = {"age": {"range": [0, 99]}, "dose": {"range": [0, 9]}, "label": TARGETS["class"]}
    rows, summaries = [{"age": 30 + i, "dose": i} for i in range(8)], set()
    for name, first in (("without", []), ("with", [{"dose": 1, "age": 40} | odd])):
        with OnDisk(tmp_path / name, columns) as device:
            device.add(first + rows, ["ill"] * len(first + rows))
            device.begin()
            summaries.add(encode(device.summary))
    assert len(summaries) == 1 and device.summary.names == ("age", "dose")


def test_undeclared_keys_are_those_of_most_dicts_and_never_of_one(tmp_path):
    rows = [{"hiv": 1.0, "b": 0.0}, *({"a": 1.0, "b": float(i)} for i in range(5))]
    with OnDisk(tmp_path, columns_for("two")) as device:
        with pytest.raises(InputError, match="name each column"):
            device.add(rows[:1], [1])
        device.add(rows, [1] * 6)
        device.add(rows[0], 1)
        device.begin()
        assert device.summary.names == ("a", "b")


STREAM = {"at": {"kind": "time"}, "x": {"range": [-1, 1]}, "label": {"values": [0, 1]}}


def stream(folder):
    times = 1.7e9 + np.arange(400) / 10
    pd.DataFrame({"at": times, "x": np.sin(times), "label": 1}).to_csv(
        folder / "d.csv", index=False
    )
    return folder / "d.csv"


@pytest.mark.parametrize(("own", "asked"), [("", "2s"), ("2s", ""), ("2s", "1s")])
def test_the_device_declares_its_unit_of_privacy(tmp_path, own, asked):
    with OnDisk(tmp_path / "d", STREAM, window=own, file=stream(tmp_path)) as device:
        device.agent.hello()
        with pytest.raises(InputError, match=r"budget is for .* and the job has"):
            device.say(welcome(window=asked))


def test_a_window_may_be_spelled_otherwise_by_the_job(tmp_path, no_noise):
    with OnDisk(tmp_path / "d", STREAM, window="2s", file=stream(tmp_path)) as device:
        device.begin(window="2000ms")
        assert device.count(0) == 20


def test_a_window_without_a_budget_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs `epsilon=`"):
        Device(tmp_path, name="d", insecure=True, coordinator="127.0.0.1:7447", window="2s")


def hold_up_fits(monkeypatch):
    """Returns the event that each fit waits for, and a list of whether it came in time."""
    released, in_time, fit = threading.Event(), [], finish.finish

    def held_up(*given):
        in_time.append(released.wait(20))
        return fit(*given)

    monkeypatch.setattr(finish, "finish", held_up)
    return released, in_time


def test_no_reply_waits_for_the_model_to_be_finished(tmp_path, monkeypatch):
    """The fit is held up until the coordinator has had its receipt, and a later reply too."""
    answered, heard = hold_up_fits(monkeypatch)

    def train(frames, context):
        context.send_initial_metadata(ADMISSION)
        frames = filter(None, frames)  # A heartbeat is empty.
        next(frames)
        yield encode(welcome())
        yield encode(agree({"d": decode_uplink(next(frames))}, "auto").schema)
        yield encode(SETUP)
        yield encode(EvaluateRequest(1, 1, LinearWeights(np.ones(4, np.float32))))
        result = decode_uplink(next(frames))
        query = Query(0, FIRST_GRADIENT, first_frame(3, 1.0), np.ones(4, np.float32))
        yield encode(request_for(query, 2))
        if isinstance(result, EvaluateResult) and isinstance(
            decode_uplink(next(frames)), FitResult
        ):
            answered.set()
        for _ in frames:
            pass

    with hand_coordinator(train) as address:
        invite = Invite((address,))
        options = {"insecure": True, "epsilon": 1.0, "columns": columns_for("two")}
        with Device(tmp_path, invite, "d", **options) as device:
            device.add(*draw("two", 40))
            device.wait_for_model(60)
    assert heard == [True]
    assert np.load(tmp_path / "model.npz")["privacy"] == "finished"
    assert len(load_model(tmp_path).predict(draw("two", 5)[0])) == 5


def test_a_visitor_leaves_before_its_model_is_finished(tmp_path, monkeypatch):
    """The fit is held up until the coordinator has seen the stream end."""
    left, seen = hold_up_fits(monkeypatch)

    def train(frames, context):
        context.add_callback(left.set)
        context.send_initial_metadata(ADMISSION)
        said = map(decode_uplink, filter(None, frames))
        next(said)
        yield encode(welcome())
        yield encode(agree({"d": next(said)}, "auto").schema)
        yield encode(SETUP)
        visit = next(said)
        yield encode(EvaluateRequest(1, 1, LinearWeights(np.ones(4, np.float32))))
        next(said)
        yield encode(VisitOver(visit.number, "that is all"))
        for _ in said:
            pass

    with hand_coordinator(train) as address:
        options = {"insecure": True, "epsilon": 1.0, "columns": columns_for("two")}
        with Device(tmp_path, Invite((address,)), "d", **options) as device:
            device.add(*draw("two", 40))
            assert device.sync(60) == "that is all"
    assert seen == [True] and np.load(tmp_path / "model.npz")["privacy"] == "finished"

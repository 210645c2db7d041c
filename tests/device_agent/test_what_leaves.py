"""Every byte that real agents send, held against the threat model."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.unknown_fields import UnknownFieldSet

from fedmocha.coordinator.access.authority import OwnAuthority
from fedmocha.protos import channel as wire
from fedmocha.protos.v1 import device_pb2
from support.processes import Fleet, write_devices
from support.streams import hand_coordinator

MANUAL = Path(__file__).parents[2] / "docs" / "security.md"
LISTED = {
    (message, field)
    for message, fields in re.findall(r"^\| `([A-Z]\w+)` \| (.*?) \|", MANUAL.read_text(), re.M)
    for field in re.findall(r"`(\w+)`", fields)
}


def fields_in(message):
    assert len(UnknownFieldSet(message)) == 0
    for field, value in message.ListFields():
        if message.DESCRIPTOR.name != "Uplink":
            yield message.DESCRIPTOR.name, field.name
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from fields_in(part)


def fields_sent(frames):
    return {each for frame in frames for each in fields_in(device_pb2.Uplink.FromString(frame))}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A whole job, tuning and baselines included, through a relay that holds the fleet's key."""
    folder = tmp_path_factory.mktemp("recording")
    (full,) = write_devices(folder / "data", 1, rows=60)
    small = write_devices(folder / "more", 1, rows=9, seed=1)[0].rename(folder / "small.csv")
    frames, headers = defaultdict(list), set()

    def relay(sent, context):
        metadata = dict(context.invocation_metadata())
        headers.update(metadata)
        kept = frames[metadata[wire.NAME_HEADER].decode()]
        secret = metadata.pop("authorization").removeprefix("Bearer ")
        with wire.open_channel(replace(fleet.operator, secret=secret)) as channel:
            call = channel.stream_stream(wire.TRAIN_METHOD)(
                (kept.append(frame) or frame for frame in sent), metadata=list(metadata.items())
            )
            context.send_initial_metadata(call.initial_metadata())
            yield from call

    with Fleet(folder) as fleet:
        job = ("--test-fraction", 0.2, "--compare", "--scale", "standard", "--folds", 2)
        fleet.coordinator("--devices", 2, "--exit-when-done", *job)
        with hand_coordinator(relay, OwnAuthority.kept_in(fleet.state, [])) as address:
            agents = [fleet.agent(file, "--coordinator", address) for file in (full, small)]
            assert [agent.wait() for agent in agents] == [0, 0]
    return SimpleNamespace(
        folder=folder, full=full, frames=frames, headers=headers, small_log=agents[1].log
    )


def test_the_threat_model_lists_every_field_that_the_protocol_has():
    def declared(message):
        for field in message.fields:
            if message.name != "Uplink":
                yield message.name, field.name
            if field.message_type:
                yield from declared(field.message_type)

    assert set(declared(device_pb2.Uplink.DESCRIPTOR)) == LISTED


def test_an_agent_sends_only_what_the_threat_model_lists(recording):
    sent = fields_sent(recording.frames["d0"])
    assert {("DualResult", "delta_v"), ("Summary", "means"), ("Scores", "error")} <= sent <= LISTED
    ours = {"authorization", wire.NAME_HEADER, wire.INVITE_HEADER, wire.PROTOCOL_HEADER}
    assert recording.headers - ours <= {"user-agent"}


def test_no_row_is_in_what_an_agent_sends(recording):
    everything = b"".join(recording.frames["d0"])
    for row in np.loadtxt(recording.full, delimiter=",", skiprows=1)[:, :2]:
        for form in (row.tobytes(), row.astype("<f4").tobytes(), f"{row[0]:.6g}".encode()):
            assert form not in everything


def test_a_small_device_sends_nothing_of_its_rows_and_still_gets_a_model(recording):
    sent = fields_sent(recording.frames["small"])
    assert {field for message, field in sent if message != "Hello"} == {"request"}
    assert "--min-rows" in recording.small_log
    assert np.abs(np.load(recording.folder / "small" / "model.npz")["coef"]).sum() > 0

import subprocess
import sys
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmocha.core.errors import FedmochaError, PeerError
from fedmocha.core.limits import MAX_FEATURES, MAX_MESSAGE_BYTES
from fedmocha.methods.dual.messages import DualRequest, DualResult
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.protocol import messages
from fedmocha.protocol.messages import Downlink, EvaluateRequest, FitRequest, FitResult, Uplink
from fedmocha.protos.codec import PING, decode_downlink, decode_uplink, encode
from fedmocha.protos.v1 import device_pb2
from support.messages import PAYLOADS, anything, damaged, seeded

DIRECTIONS = [(Uplink, decode_uplink), (Downlink, decode_downlink)]


def singles(size):
    return np.ones(size, np.float32)


def test_the_committed_stubs_match_the_protos():
    script = Path(__file__).parents[2] / "protos" / "generate.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "kind", [*filter(is_dataclass, vars(messages).values()), *PAYLOADS.values()]
)
def test_the_proto_mirrors_each_message(kind):
    proto = device_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"fedmocha.v1.{kind.__name__}")
    payloads = getattr(proto.oneofs_by_name.get("payload"), "fields", ())
    names = {"payload" if each in payloads else each.name for each in proto.fields}
    assert names == {each.name for each in fields(kind)}


@pytest.mark.parametrize(("kinds", "decode"), DIRECTIONS)
@seeded(60)
@given(st.data())
def test_any_message_survives_the_trip(kinds, decode, data):
    message = data.draw(anything(kinds))
    arrived = decode(encode(message))
    assert type(arrived) is type(message)
    np.testing.assert_equal(asdict(arrived), asdict(message))


@pytest.mark.parametrize(("kinds", "decode"), DIRECTIONS)
@seeded(100)
@given(st.data())
def test_damaged_bytes_are_a_message_or_the_peers_error(kinds, decode, data):
    frame = data.draw(damaged(anything(kinds).map(encode)) | st.binary())
    try:
        assert isinstance(decode(frame), kinds)
    except PeerError as error:
        assert str(error).startswith("a message is")


def test_vectors_are_raw_little_endian_rows():
    weights = np.asfortranarray([[1.0, 2.0], [3.0, 4.0]])
    sent = device_pb2.Downlink.FromString(encode(EvaluateRequest(1, 1, LinearWeights(weights))))
    assert sent.evaluate_request.linear_weights.weights == bytes.fromhex(
        "0000803f 00000040 00004040 00008040"
    )


@pytest.mark.parametrize("weights", [1, 562, 1_000_000])
def test_a_round_costs_at_most_8_bytes_a_weight_and_300(weights):
    largest, one, vector = 2**64 - 1, singles(1), singles(weights)
    asked = DualRequest(largest, (0,), vector, one, one, one)
    order = FitRequest(largest, largest, 0.1, 0.1, asked)
    reply = FitResult(largest, DualResult(largest, vector, one, one, one, one), 0.1)
    framing = 2 * (5 + 9 + 22)  # gRPC, HTTP/2 and TLS, each way.
    assert len(encode(order)) + len(encode(reply)) + framing <= 8 * weights + 300


def test_a_message_past_the_limit_is_not_sent():
    weights = np.zeros(MAX_MESSAGE_BYTES // 4, np.float32)
    with pytest.raises(FedmochaError, match="limit for a message is 256 MiB"):
        encode(EvaluateRequest(1, 1, LinearWeights(weights)))


def test_a_list_past_the_limit_is_not_unpacked():
    frame = device_pb2.Uplink(summary={"empty_cells": [0] * (MAX_FEATURES + 1)})
    with pytest.raises(PeerError, match=f"limit is {MAX_FEATURES:,}"):
        decode_uplink(frame.SerializeToString())


def test_a_ping_can_be_sent_back_as_it_came():
    assert device_pb2.Uplink.FromString(PING).WhichOneof("kind") == "ping"

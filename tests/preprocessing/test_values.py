"""No text value or cell that one device holds reaches anybody else."""

import zipfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedmocha.coordinator.access.authority import OwnAuthority
from fedmocha.estimators import MultiTaskRegressor
from fedmocha.preprocessing.sealing import seal, tag_of, unseal
from fedmocha.protos import channel as wire
from fedmocha.tables.arrays import table_of
from support.processes import Fleet, fedmocha
from support.streams import hand_coordinator
from support.tables import run_of

LAB_VALUE = 48213.25


def test_two_devices_open_a_value_and_a_false_copy_opens_nothing():
    ann, bob = seal("Zürich", "city", "ann", 7), seal("zürich", "City", "bob", 7)
    assert unseal([("ann", ann), ("bob", bob)]) == ["Zürich", "zürich"]
    assert unseal([("ann", ann), ("bob", ann)]) == []
    others = (seal("Zürich", "city", "ann", 8), seal("Zürich", "born", "ann", 7))
    assert tag_of(ann) not in map(tag_of, others)


def site(number, name, values, rows=60):
    random = np.random.default_rng(number)
    return pd.DataFrame({"x": random.normal(size=rows), name: np.resize(values, rows)})


def features_of(name, sites, **options):
    frames = (site(number, name, values) for number, values in enumerate(sites))
    fleet = {f"d{t}": table_of(x, x.x > 0, **options) for t, x in enumerate(frames)}
    return run_of(fleet, lam=0.1).model().feature_names[1:]


def people(*numbers):
    return [f"person {number}" for number in numbers]


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("who", [people(*range(60)), people(*range(60))]),
        ("who", [people(*range(20)), people(*range(19, 39))]),
        ("who", [people(*range(20)), people(*range(8, 28))]),
        ("who", [people(0, 1, 2), people(2, 3, 4)]),
        ("PatientName", [people(0, 1, 2), people(0, 1, 2)]),
        ("patient_id", [[1001, 1002, 1003], [1001, 1002, 1003]]),
        ("note", [["word " * 30, "short"], ["word " * 30, "short"]]),
    ],
)
def test_identifiers_reveal_nothing_even_where_sites_share_them(name, sites):
    assert features_of(name, sites) == ()


def test_kinds_are_learned_from_where_two_devices_have_them():
    sites = [["icu", "day", "annex"], ["icu", "day"], ["day", "ICU"]]
    assert features_of("ward", sites) == ("ward=day", "ward=icu")
    declared = {"ward": {"values": ["icu", "day", "annex"]}}
    assert "ward=annex" in features_of("ward", sites, columns=declared)
    months = [f"month {number}" for number in range(12)]
    assert len(features_of("season", [months, months])) == 12


def test_a_lone_table_in_its_users_process_keeps_its_kinds():
    x = site(0, "ward", ["icu", "day"])
    assert list(MultiTaskRegressor(lam=0.1).fit(x, x.x).features_) == ["x", "ward=day", "ward=icu"]


def stored_bytes(folder):
    """But for each device's copy of its own rows."""
    for path in (each for each in folder.rglob("*.*") if each.name != "kept.db"):
        yield path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


def test_nothing_of_one_site_is_in_any_byte_that_the_others_receive_or_store(tmp_path):
    first = site(0, "who", np.repeat(people(*range(20)), 3)).assign(
        ward=np.resize(["icu", "day", "annex nine"], 60),
        lab=[LAB_VALUE] + [None] * 59,
        copied=[LAB_VALUE + 1] * 8 + [None] * 52,
    )
    second = site(1, "who", np.repeat(people(*range(19, 39)), 3)).assign(
        ward=np.resize(["icu", "day"], 60), lab=None, copied=None
    )
    (tmp_path / "data").mkdir()
    for name, frame in (("d0", first), ("d1", second)):
        frame.assign(label=frame.x > 0).to_csv(tmp_path / f"data/{name}.csv", index=False)
    heard = defaultdict(list)

    def relay(sent, context):
        metadata = dict(context.invocation_metadata())
        secret = metadata.pop("authorization").removeprefix("Bearer ")
        with wire.open_channel(replace(fleet.operator, secret=secret)) as channel:
            call = channel.stream_stream(wire.TRAIN_METHOD)(
                (heard["up"].append(frame) or frame for frame in sent),
                metadata=list(metadata.items()),
            )
            context.send_initial_metadata(call.initial_metadata())
            yield from (heard["down"].append(frame) or frame for frame in call)

    with Fleet(tmp_path / "fleet") as fleet:
        coordinator = fleet.coordinator("--devices", 2, "--exit-when-done", "--test-fraction", 0.2)
        with hand_coordinator(relay, OwnAuthority.kept_in(fleet.state, [])) as address:
            files = sorted((tmp_path / "data").iterdir())
            agents = [fleet.agent(file, "--coordinator", address) for file in files]
            assert [each.wait() for each in (*agents, coordinator)] == [0, 0, 0]
    export = fedmocha("export", fleet.folder / "d1").stdout
    assert '"equals": "icu"' in export and b"icu" not in b"".join(heard["up"])
    everything = b"".join(
        [*heard["up"], *heard["down"], *stored_bytes(fleet.folder), export.encode()]
    )
    secrets = [text.encode(code) for text in ("person", "annex") for code in ("utf-8", "utf-32-le")]
    secrets += [
        kind(cell).tobytes()
        for cell in (LAB_VALUE, LAB_VALUE + 1)
        for kind in (np.float32, np.float64)
    ]
    assert [secret for secret in (*secrets, b"48213.2", b"48214.2") if secret in everything] == []
    with np.load(fleet.state / "state.npz") as state, np.load(fleet.state / "model.npz") as model:
        lone = [list(model["features"]).index(name) for name in ("lab", "copied")]
        vectors = [state[name] for name in state if name.endswith(".v")]
        assert vectors and not any(v[..., lone].any() for v in vectors)

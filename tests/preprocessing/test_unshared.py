"""The figures of a column that one site alone has reach no other device."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.job import Job
from fedmocha.protocol.outline import Schema
from fedmocha.protos.codec import encode
from fedmocha.storage.model_file import read_model, write_model
from fedmocha.tables.arrays import table_of
from support.tables import stream
from support.tabletop import Tabletop

JOBS = {
    "center": {"lam": 1e-3, "scale": "center", "trend": True},
    "standard": {"lam": 1e-3, "scale": "standard", "trend": True},
    "none": {"lam": 1e-3, "scale": "none", "trend": True},
    "rank": {"lam": 1e-3, "scale": "rank", "trend": True},
    "rbf": {"lam": 1e-3, "scale": "center", "kernel": "rbf", "components": 128, "width": 2.0},
    "trees": {"model": "trees", "max_rounds": 12},
}


def site(seed, rows=80):
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    return x, x.a.to_numpy() + random.normal(0, 0.1, rows)


def with_own_columns(level, size, since, code, seed=0):
    """A site with a salary, which the target follows, and a date."""
    x, y = site(seed)
    plain = np.random.default_rng(seed + 100).normal(size=len(y))
    salary = level + size * plain
    salary[:6] = code
    hired = pd.date_range(since, periods=len(y), freq="3D")
    return table_of(x.assign(salary=salary, hired=hired), y + 2 * plain * (salary != code))


class Recording(Tabletop):
    def __init__(self, *args, **options):
        self.schemas = {}
        super().__init__(*args, **options)

    def post(self, sends):
        self.schemas |= {name: each for name, each in sends if isinstance(each, Schema)}
        super().post(sends)


def fleet_with(own, job, others=("b", "c")):
    fleet = {"owner": own} | {name: table_of(*site(1 + t)) for t, name in enumerate(others)}
    top = Recording(fleet, Job(**job), min_rows=10)
    top.run()
    top.join("late", table_of(*site(7)), min_rows=10)
    if others:
        top.join("small", table_of(*site(8, rows=6)), min_rows=10)
    top.run()
    return top


@pytest.mark.parametrize("others", [("b", "c"), ()])
@pytest.mark.parametrize("job", JOBS)
def test_what_the_others_get_is_the_same_whatever_one_sites_own_figures(tmp_path, job, others):
    own = with_own_columns(48.25, 7.5, "2019-03-04", -9999)
    top = fleet_with(own, JOBS[job], others)
    other = fleet_with(with_own_columns(3.5, 0.4, "1994-11-20", -999), JOBS[job], others)
    write_model(tmp_path / "fleet.npz", top.coordinator.model())
    fleets = read_model(tmp_path / "fleet.npz")
    for name in top.agents.keys() - {"owner"}:
        assert encode(top.schemas[name]) == encode(other.schemas[name])
        write_model(tmp_path / "model.npz", top.agents[name].model)
        model = read_model(tmp_path / "model.npz")
        assert encode(model.schema) == encode(top.schemas[name]) and not model.scaling
        rows, trained = table_of(site(9)[0], None), name if name in fleets.devices else None
        if name in fleets.devices and others:
            assert model.scores(rows, name) == pytest.approx(fleets.scores(rows, trained), abs=1e-4)
        elif name in fleets.devices:
            blank = table_of(site(9)[0].assign(salary=np.nan, hired=np.nan), None)
            assert model.scores(rows, name) == pytest.approx(fleets.scores(blank, name), abs=1e-4)
    scores = top.agents["owner"].model.scores(own, "owner")
    assert scores == pytest.approx(fleets.scores(own, "owner"), abs=1e-4)
    assert np.std(scores[0] - own.target) < 0.5 * np.std(own.target)
    assert "other units" not in " ".join(top.coordinator.devices["owner"].notes)


def test_others_read_the_column_as_empty_and_a_late_joiner_with_it_learns_from_it():
    top = fleet_with(with_own_columns(48.25, 7.5, "2019-03-04", -9999), JOBS["standard"])
    second = with_own_columns(900, 100, "2022-01-01", -999, seed=3)
    top.join("second", second)
    model, without = top.run().model(), table_of(site(3)[0], None)
    for name in ("b", None):
        assert model.scores(second, name) == pytest.approx(model.scores(without, name))
    assert np.std(model.scores(second, "second")[0] - second.target) < 0.3
    assert top.schemas["second"].scaling.means == pytest.approx(
        [second.column("salary")[6:].mean()]
    )


def test_the_column_is_pooled_once_a_second_device_has_it():
    own = with_own_columns(48.25, 7.5, "2019-03-04", -9999)
    top = Tabletop({"owner": own, "b": table_of(*site(1))}, Job(lam=1e-3), continual=True)
    assert top.run().model().schema.unshared == (2,)
    schema = top.give({"b": with_own_columns(50, 7, "2019-03-04", -9999, seed=1)}).model().schema
    assert not schema.unshared and schema.means[2] == pytest.approx(49, abs=2)


def test_one_sites_own_channel_of_a_stream_stays_with_it():
    def schema_of_the_other(level):
        frames = {"owner": stream(800).assign(z=lambda f: level * (2 + f.x)), "b": stream(800, 1)}
        fleet = {n: table_of(f.drop(columns="label"), f.label) for n, f in frames.items()}
        top = Recording(fleet, Job(lam=0.1, window="32"))
        model = top.run().model()
        assert model.labels(model.scores(fleet["owner"], "owner"))[100::200] == ["sit", "run"] * 2
        return encode(top.schemas["b"])

    assert schema_of_the_other(3.0) == schema_of_the_other(700.0)

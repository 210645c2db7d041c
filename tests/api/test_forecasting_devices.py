"""An agent and a `Device` that forecast side by side, over real sockets, while their rows grow."""

import numpy as np
import pandas as pd
import pytest

from fedmocha.api import Device, load_model
from fedmocha.simulation.synthetic import meters_fleet
from fedmocha.tables.writers import write_fleet
from support.processes import Fleet, wait_until


def test_living_devices_forecast_from_their_newest_rows_and_score_the_truth(tmp_path):
    files = [*write_fleet(tmp_path / "homes", meters_fleet(2, days=35), None, "kwh").values()]
    logged, added = map(pd.read_csv, files)
    logged[:-96].to_csv(files[0], index=False)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 2, "--forecast", "24h")
        fleet.agent(files[0], "--label", "kwh")
        with Device(tmp_path / "app", fleet.invite().format(), "app") as device:
            device.add(added[:-96].drop(columns="kwh"), added.kwh[:-96])
            fleet.wait_for(lambda status: status["converged"])
            device.wait_for_model(timeout=60)
            assert device.forecast()["time"].tolist() == added.time[-96:-72].tolist()

            device.add(added[-96:-24].drop(columns="kwh"), added.kwh[-96:-24])
            found = device.forecast()
            assert found["time"].tolist() == added.time[-24:].tolist()
            assert found["forecast"] == pytest.approx(added.kwh[-24:], abs=3 * added.kwh.std())

            logged[-96:].to_csv(files[0], index=False, header=False, mode="a")
            status = fleet.wait_for(lambda status: status["devices"]["home-01"].get("live_error"))
            assert status["devices"]["home-01"]["live_error"] < logged.kwh.std()
        wait_until((tmp_path / "home-01/model.npz").exists)
        assert len(load_model(tmp_path / "home-01").forecast(logged)["upper"]) == 24


@pytest.mark.parametrize("follows_a_file", [False, True])
def test_a_device_is_given_a_known_future_as_rows_without_labels(tmp_path, follows_a_file):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200)})
    rows["offer"] = np.append(random.random(197) < 0.2, [0, 1, 0])
    sales = 100 + 50 * rows.offer + random.normal(0, 3, len(rows))
    sales, file = sales.mask(rows.index >= 197), tmp_path / "shop.csv" if follows_a_file else None
    rows.assign(label=sales).to_csv(tmp_path / "shop.csv", index=False)
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 1, "--forecast", 3)
        invite, columns = fleet.invite().format(), {"offer": {"known": True}}
        with Device(tmp_path / "app", invite, "app", columns=columns, file=file) as device:
            if not follows_a_file:
                device.add(rows, sales)
            device.sync(timeout=60)
            assert device.forecast()["forecast"] == pytest.approx([100, 150, 100], abs=10)
            if follows_a_file:  # As `copytruncate` leaves it: the writer goes on with no header.
                rest = rows.assign(label=sales)[-3:].assign(offer=[1, 0, 0])
                rest.to_csv(file, index=False, header=False)
                assert device.forecast()["forecast"] == pytest.approx([150, 100, 100], abs=10)

"""Each profile's limits, measured inside the containers that `fleet up` makes."""

import json
from pathlib import Path

import pytest

from fedmocha.fleet import plan
from fedmocha.fleet.control import Fleet, execute
from fedmocha.fleet.profiles import read_profiles
from support.containers import own_fleet
from support.processes import write_devices

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]

PROFILES = read_profiles()
PROBE = ("python", "-S", "-c", Path(__file__).with_name("probe.py").read_text())
TRANSFER_SECONDS = 10


@pytest.fixture(scope="module")
def idle_fleet(engine, image, tmp_path_factory):
    """One device of each profile, done with training."""
    data = tmp_path_factory.mktemp("data")
    write_devices(data, len(PROFILES))
    with own_fleet() as command:
        command.up(image, data, "--lam", 0.1)
        command("wait")
        fleet = Fleet(engine, command.name)
        fleet.coordinator().exec_run([*PROBE, "serve"], detach=True)
        yield fleet


@pytest.mark.parametrize("name", PROFILES)
def test_cpu_bandwidth_and_round_trip_are_within_a_quarter_of_the_profile(idle_fleet, name):
    profile, container = PROFILES[name], idle_fleet.find(f"{name}-1")
    link = profile.link
    sizes = [str(int(kbit * 125 * TRANSFER_SECONDS)) for kbit in (link.down_kbit, link.up_kbit)]
    measured = json.loads(execute(container, [*PROBE, "cpu"]))
    measured |= json.loads(execute(container, [*PROBE, "link", plan.COORDINATOR, *sizes]))
    print(name, {key: round(value, 3) for key, value in measured.items()})
    stated = {"cpu": profile.cpu, "round_trip_ms": link.round_trip_ms}
    stated |= {"down_kbit": link.down_kbit, "up_kbit": link.up_kbit}
    assert measured == pytest.approx(stated, rel=0.25)
    assert container.attrs["HostConfig"]["Memory"] == profile.memory_mb * 2**20

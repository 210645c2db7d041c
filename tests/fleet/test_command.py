"""`fedmocha fleet` on a real engine, with small fleets."""

import json
import secrets

import numpy as np
import pytest
from docker.types import IPAMConfig, IPAMPool

from fedmocha.fleet import plan
from fedmocha.fleet.control import Fleet
from support.containers import by_name, eventually, unusual_port
from support.processes import write_devices

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]

AWKWARD = "-Zoë's $HOME=[b]"


@pytest.fixture
def data(tmp_path):
    write_devices(tmp_path / "data", 2)[1].rename(tmp_path / "data" / f"{AWKWARD}.csv")
    return tmp_path / "data"


def inventory(engine):
    kinds = (engine.containers.list(True), engine.volumes.list(), engine.networks.list())
    return {each.name for kind in kinds for each in kind}


def test_a_fleet_trains_suffers_faults_and_takes_only_itself_away(
    engine, image, fleet, data, tmp_path, request
):
    bystander = engine.volumes.create(f"fedmocha.{fleet.name}.bystander")
    request.addfinalizer(bystander.remove)
    before = inventory(engine)
    groups = tmp_path / "groups.csv"
    groups.write_text(f"device,group\nd0,a\n{AWKWARD},a\n", encoding="utf-8")
    job = ("--regularizer", "mean", "--groups", groups, "--lam", 0.1)

    shown = fleet.up(image, data, "--profiles", "laptop", *job).stdout
    assert AWKWARD in shown
    assert "Live page: http://127.0.0.1:" in shown
    assert {each["shaping"] for each in fleet.members().values()} - {None} <= {"netem", "tbf+relay"}
    assert "link: 30000 kbit/s down" in fleet("logs", "d0").stdout
    result = fleet.result(tmp_path / "out")
    assert result["converged"]
    assert result["job"]["groups"] == {"d0": "a", AWKWARD: "a"}
    assert set(np.load(tmp_path / "out/model.npz")["devices"]) == {"d0", AWKWARD}
    assert "exists" in fleet.up(image, data, check=False).stderr

    def reaches_coordinator():
        dial = "import socket; socket.create_connection(('coordinator', 7447), 3)"
        return Fleet(engine, fleet.name).find("d0").exec_run(["python", "-c", dial]).exit_code == 0

    def state():
        return next(each["state"] for each in fleet.members().values() if each["device"] == "d0")

    for fault, broken, mend in (
        ("pause", "paused", "resume"),
        ("partition", "partitioned", "heal"),
        ("kill", "exited", "start"),
    ):
        fleet(fault, "d0")
        assert state() == broken
        if fault == "partition":
            assert not reaches_coordinator()
        fleet(mend, "d0")
        eventually(reaches_coordinator, f"the link after {mend}")
        assert state() == "running"
    eventually(lambda: by_name(fleet.status())["d0"]["connected"], "the device to return")
    assert fleet("resume", "d0", check=False).returncode == 2
    assert fleet("kill", "nobody", check=False).returncode == 2

    fleet("down")
    assert inventory(engine) == before


def test_a_link_that_cannot_be_shaped_is_refused_in_a_line(engine, image):
    launch = ["python", "-m", "fedmocha.fleet.launch"]
    command = [*launch, "--link=down_kbit=1,up_kbit=1,round_trip_ms=1", "echo", "ran"]
    container = engine.containers.run(image, command, user="root", detach=True)
    try:
        assert container.wait()["StatusCode"] == 1
        (line,) = container.logs().decode().splitlines()
        assert "cannot shape the link" in line
    finally:
        container.remove(force=True)


def test_shaping_that_is_turned_off_is_said_aloud(image, fleet, data):
    done = fleet.up(image, data, "--profiles=laptop", "--lam=1", env={"FEDMOCHA_SHAPING": "off"})
    assert "not shaped" in done.stderr
    assert "not shaped" in fleet("logs", "d0").stdout
    assert fleet("partition", "d0", check=False).returncode == 2


def test_a_failed_start_says_why_and_leaves_nothing(engine, image, fleet, data):
    before = inventory(engine)
    done = fleet.up(image, data, "--profiles=laptop", "--positive=absent", check=False)
    assert done.returncode == 2
    assert "no training row has the label 'absent'" in done.stderr.splitlines()[-1]
    done = fleet.up("fedmocha:absent", data, "--profiles=laptop", check=False)
    assert done.returncode == 1 and "fedmocha:absent" in done.stderr.splitlines()[-1]
    assert inventory(engine) == before


def test_the_image_is_built_from_a_given_checkout(engine, checkout, fleet, data):
    fleet("up", data, "--source", checkout, "--profiles=laptop", "--page-port", unusual_port())
    assert plan.IMAGE in Fleet(engine, fleet.name).coordinator().image.tags


def test_the_users_proxy_does_not_come_between_the_containers(engine, image, fleet, data, tmp_path):
    proxy = "http://127.0.0.1:1"
    settings = {"proxies": {"default": {"httpProxy": proxy, "httpsProxy": proxy}}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    fleet.up(image, data, "--profiles=laptop", "--lam=1", env={"DOCKER_CONFIG": str(tmp_path)})
    device = Fleet(engine, fleet.name).find("d0")
    assert f"http_proxy={proxy}" in device.attrs["Config"]["Env"]
    assert fleet.result(tmp_path / "out")["converged"]
    assert fleet.members()["laptop-1"]["profile"] == "laptop"


def test_a_wearable_reaches_the_coordinator_on_a_network_with_ipv6(engine, image, request):
    pools = IPAMConfig(pool_configs=[IPAMPool(subnet=f"fd00:{secrets.token_hex(2)}::/64")])
    name = f"fedmocha-test-{secrets.token_hex(4)}"
    network = engine.networks.create(name, enable_ipv6=True, ipam=pools)
    request.addfinalizer(network.remove)
    serve = "fedmocha coordinator --insecure --devices=1 --listen=0.0.0.0:7447"
    coordinator = engine.containers.run(image, serve, name=name, network=name, detach=True)
    request.addfinalizer(lambda: coordinator.remove(force=True))
    eventually(lambda: b"listening on" in coordinator.logs(), "the coordinator")
    command = f"""python -m fedmocha.fleet.launch
        --link=down_kbit=32,up_kbit=32,round_trip_ms=200,mtu=576
        fedmocha status --json --insecure --coordinator={name}:7447"""
    shaping = {"user": "root", "cap_add": ["NET_ADMIN"], "devices": ["/dev/net/tun"]}
    shown = engine.containers.run(image, command.split(), network=name, remove=True, **shaping)
    assert json.loads(shown)["phase"] == "waiting"


@pytest.mark.parametrize(
    ("kept", "lacks"),
    [
        ({"cpu_quota": 6000}, "memory"),
        ({"cpu_quota": 6000, "mem_limit": "1g", "memswap_limit": -1}, "swap"),
        ({}, "CPU or memory"),
    ],
)
def test_a_limit_that_docker_has_dropped_is_not_shown_as_in_force(
    engine, image, fleet, kept, lacks
):
    """The container is made as a host that lacks those limits leaves it."""
    labels = {plan.FLEET_LABEL: fleet.name, plan.SERVICE_LABEL: "a", plan.PROFILE_LABEL: "phone"}
    engine.containers.create(image, labels=labels, **kept)
    assert fleet.members()["a"]["profile"] == f"phone (no {lacks} limit)"
    assert f"have no {lacks} limit" in fleet("ps").stderr

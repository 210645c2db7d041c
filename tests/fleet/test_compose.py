"""`docker compose up`, as a new user runs it. The tests share one fleet."""

import json
import os
import re
import secrets

import pytest

from fedmocha.fleet import layout, plan
from fedmocha.fleet.transfer import get_file
from support.containers import by_name, eventually, run, unusual_port

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]


class Project:
    def __init__(self, engine, checkout):
        self._engine, self._checkout = engine, checkout
        self._name = f"fedmocha-test-{secrets.token_hex(4)}"
        self._environment = os.environ | {"FEDMOCHA_PAGE_PORT": str(unusual_port())}

    def __call__(self, *words, check=True):
        command = ("docker", "compose", "--project-name", self._name, *words)
        return run(*command, check=check, cwd=self._checkout, env=self._environment)

    def containers(self):
        filters = {"label": f"com.docker.compose.project={self._name}"}
        found = self._engine.containers.list(filters=filters)
        return {each.labels[plan.SERVICE_LABEL]: each for each in found}

    def finished(self):
        """The status, once training is over and every device is connected."""

        def look():
            done = self("exec", "-T", "coordinator", "fedmocha", "status", "--json", check=False)
            status = json.loads(done.stdout or "{}")
            over = status.get("phase") == "finished"
            return over and all(each["connected"] for each in status["devices"]) and status

        return eventually(look, "the fleet to finish")


@pytest.fixture(scope="module")
def compose(engine, checkout):
    project = Project(engine, checkout)
    try:
        project("up", "--detach", "--wait")
        project.finished()
        yield project
    finally:
        project("down", "--volumes")


def test_it_converges_with_the_profiles_doing_different_amounts_of_work(compose):
    status = compose.finished()
    assert status["gap"] <= 1e-3
    work = {name: device["total_passes"] for name, device in by_name(status).items()}
    print(f"{status['round']} rounds in {status['seconds']:.0f} s; passes: {work}")
    assert len(work) == 8
    assert min(work["laptop-1"], work["laptop-2"]) > 1.5 * max(
        work["wearable-1"], work["wearable-2"]
    )
    shown = compose("exec", "-T", "coordinator", "fedmocha", "status").stdout
    assert all(name in shown for name in work)


def test_the_printed_link_opens_the_page_from_the_host(compose, engine):
    link = re.findall(
        r"Live page: (http://127\.0\.0\.1:\S+)", compose("logs", "coordinator").stdout
    )
    fetch = """
import sys, urllib.request as web
print(web.build_opener(web.HTTPCookieProcessor).open(sys.argv[1]).read().decode())
"""
    command = ["python", "-c", fetch, link[-1]]
    assert b"<title>" in engine.containers.run(plan.IMAGE, command, network="host", remove=True)


def test_every_process_is_unprivileged(compose):
    for container in compose.containers().values():
        table = container.top(ps_args="-o pid,uid,args")["Processes"]
        assert {int(uid) for _, uid, args in table if "fedmocha" in args} == {layout.USER}
        assert (
            "CapPrm:\t0000000000000000" in container.exec_run("cat /proc/1/status").output.decode()
        )


def test_each_agent_has_rows_and_an_invite_of_its_own_and_no_others(compose):
    agents = [each for name, each in compose.containers().items() if name != "coordinator"]
    for name in (layout.ROWS, layout.INVITE):
        assert len({get_file(each, layout.DEVICE / name) for each in agents} - {None}) == 8
    for agent in agents:
        assert [each["Destination"] for each in agent.attrs["Mounts"]] == [str(layout.DEVICE)]


def test_a_wearable_has_trained_in_128_mb_and_was_never_restarted(compose):
    wearable = compose.containers()["wearable-1"].attrs
    assert wearable["HostConfig"]["Memory"] == 128 * 2**20
    assert wearable["RestartCount"] == 0


@pytest.mark.parametrize(
    "steps",
    [[["restart", "coordinator"]], [["restart"]], [["down"], ["up", "--detach"]]],
    ids=["restart coordinator", "restart", "down and up"],
)
def test_starting_again_loses_nothing(compose, steps):
    def kept():
        status = compose.finished()
        agent = compose.containers()["wearable-1"]
        key = get_file(agent, layout.DEVICE / layout.AGENT_STATE / "device.key")
        return status["round"], status["gap"], status["test_error"], len(key), key

    before = kept()
    for step in steps:
        compose(*step)
    assert kept() == before

"""The page, the client and `fedmocha status`, against real processes over TLS."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.protos.client import Client
from support.processes import Fleet, fedmocha, wait_until, write_devices

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>[bold]&amp;`"
JOB = ("--devices", 3, "--lam", 0.01, "--test-fraction", 0.25)


def start(fleet, *options):
    coordinator = fleet.coordinator("--page", "127.0.0.1:0", *JOB, *options)
    coordinator.says("Live page: ")
    return coordinator, re.search(r"Live page: (\S+)", coordinator.log)[1]


def join(fleet):
    first, *others = write_devices(fleet.folder / "data", 3)
    return [fleet.agent(first, "--name", HOSTILE), *map(fleet.agent, others)]


def get(url, token=None):
    request = Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        return build_opener(ProxyHandler({})).open(request, timeout=60)
    except HTTPError as refusal:
        return refusal


def shows(page, selector, text):
    pytest.importorskip("playwright.sync_api").expect(page.locator(selector)).to_contain_text(text)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("done")) as fleet:
        coordinator, link = start(fleet)
        join(fleet)
        fleet.wait_for(lambda status: status["phase"] == "finished")
        base, token = link.split("?token=")
        with Client.from_state(fleet.state) as client:
            yield SimpleNamespace(**locals())


def test_the_page_follows_a_run_through_a_kill_and_a_restart(page, tmp_path):
    with Fleet(tmp_path) as fleet:
        endless = ("--method", "mocha", "--max-passes", 0.01, "--tol", 1e-15, "--deadline", 1)
        coordinator, link = start(fleet, *endless)
        page.goto(link)
        shows(page, "#progress", "0 of 3 have joined")
        shows(page, "#devices", "No device has joined yet")

        *others, victim = join(fleet)
        fleet.wait_for(lambda s: sum(bool(d["last_round"]) for d in s["devices"].values()) == 3)
        # With nobody left to answer, rounds last their deadline and can be told apart.
        for agent in others:
            agent.signal(signal.SIGSTOP)
        victim.kill()
        killed_in = fleet.status()["round"]

        shows(page, "#devices tr:has-text('d2')", "offline")
        outcome = f"""() => {{
            const [{{x, z}}] = document.querySelector("#timeline .chart").data ?? [{{x: []}}];
            const row = view.history?.timeline.rows.findIndex((each) => each.name === "d2");
            const column = x.indexOf({killed_in + 2});
            return column < 0 ? null : Object.values(OUTCOMES)[z[row][column]];
        }}"""
        assert wait_until(lambda: page.evaluate(outcome)) == "missing"
        shows(page, "#progress", "No device is replying")

        coordinator.kill()
        shows(page, "#connection", "Disconnected")
        shows(page, "#notice", "This is how things stood")
        start(fleet, *endless, "--page", urlsplit(link).netloc)
        shows(page, "#connection", "Live")


def test_absent_devices_are_named_until_they_return_and_the_result_outlasts_the_run(page, tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator, link = start(fleet, "--deadline", 0.3, "--exit-when-done")
        last, *files = write_devices(tmp_path / "data", 3)
        frozen, killed = map(fleet.agent, files)
        page.goto(link)
        shows(page, "#progress", "2 of 3 have joined")
        frozen.signal(signal.SIGSTOP)
        killed.kill()
        fleet.agent(last)

        shows(page, "#progress", "Held up by 2 absent devices")
        shows(
            page, "#progress", "Bring back 'd2', 'd1', or go on without one by fedmocha leave-out"
        )
        frozen.signal(signal.SIGCONT)
        killed.start()
        assert coordinator.wait() == 0

        shows(page, "#connection", "Ended")
        shows(page, "#progress", "Converged")
        assert page.locator("#health.good").is_visible() and page.locator("#notice").is_hidden()
        page.fill("#devices input", "d2")
        page.click("#devices .name")
        shows(page, "#device", "Test error")

        start(fleet, "--deadline", 0.3, "--page", urlsplit(link).netloc)
        shows(page, "#connection", "Live")
        shows(page, "#device", "offline")


def test_the_ending_is_not_waited_for_without_the_credential(done, page):
    page.goto(done.base)

    closed = """() => new Promise((resolve) => {
        const socket = new WebSocket(`ws://${location.host}/api/ending`);
        Object.assign(socket, {onopen: () => socket.send("wrong"), onclose: () => resolve(true)});
    })"""

    assert page.evaluate(closed)


def test_a_name_like_markup_stays_text_on_the_page(done, page):
    page.goto(done.link)

    for chart in ("timeline", "errors", "relationships"):
        shows(page, f"#{chart} .chart", "<script>alert(1)…")
    page.locator("#errors").scroll_into_view_if_needed()
    place = page.evaluate("(name) => view.errors.findIndex((each) => each.name === name)", HOSTILE)
    page.evaluate(
        "(i) => Plotly.Fx.hover(find('#errors .chart'), [{curveNumber: 0, pointNumber: i}])", place
    )
    shows(page, "#errors .hoverlayer", HOSTILE)
    page.fill("#devices input", "SCRIPT")
    page.locator("#devices .name").nth(1).wait_for(state="detached")
    page.click("#devices .name")
    shows(page, "#device-name", HOSTILE)
    shows(page, "#device", "Training rows")
    assert page.locator("img, main script, dialog script").count() == 0


def test_the_credential_leaves_the_address_bar_and_survives_a_reload(done, page):
    refusals = done.coordinator.log.count("refused")
    page.goto(done.base)
    shows(page, "#connection", "Not signed in")
    assert page.locator("main").is_hidden()

    page.goto(done.link)
    shows(page, "#progress", "Converged")
    assert done.token not in page.url and not page.context.cookies()
    assert page.reload().ok
    shows(page, "#progress", "Converged")
    assert done.coordinator.log.count("refused") == refusals


def test_a_lost_link_is_printed_again_but_not_for_an_invited_operator(done):
    assert fedmocha("status", "--state", done.fleet.state, "--link").stdout == f"{done.link}\n"

    with Client(done.fleet.invite(operator=True)) as guest:
        assert guest.status().phase == "finished"
        with pytest.raises(InputError, match="--state"):
            guest.link()


def test_the_table_keeps_focus_and_selection_while_its_rows_change_and_move(done, page):
    page.goto(done.link)
    page.get_by_role("button", name="d2", exact=True).focus()

    kept = page.evaluate("""() => {
        const focused = document.activeElement;
        getSelection().selectAllChildren(focused.closest("tr").querySelector(".minor"));
        const selected = String(getSelection());
        return [1, 2, 3].map((turn) => {
            const {devices} = view.status;
            devices.unshift(devices.pop());
            devices.forEach((each) => each.missed_rounds = 70 + turn);
            showStatus();
            const names = [...document.querySelectorAll("#devices .name")].map((n) => n.innerText);
            return String(names) === String(devices.map((each) => each.name))
                && focused.closest("tr").textContent.includes(70 + turn)
                && document.activeElement === focused && String(getSelection()) === selected;
        });
    }""")

    assert kept == [True] * 3


def test_the_live_table_sorts_and_searches(done, page):
    page.goto(done.link)

    for order in ([HOSTILE, "d1", "d2"], ["d2", "d1", HOSTILE]):
        page.get_by_role("button", name="Device").click()
        shows(page, "#devices .name", order)
    page.fill("#devices input", "D1 ")
    shows(page, "#devices .note", "1 of 1")
    shows(page, "#columns", "f0")
    with get(f"{done.base}api/status?offset=2&limit=5&order=name", done.token) as answer:
        assert [each["name"] for each in json.load(answer)["devices"]] == ["d2"]
    shows(page, "#calibration", "On 30 test rows")


@pytest.mark.slow
def test_firefox_shows_the_live_page(done, firefox):
    firefox.goto(done.link)

    wait_until(lambda: firefox.evaluate("find('#calibration .point') && ending.readyState === 1"))
    assert "Converged" in firefox.evaluate("find('#progress').innerText")


def test_firefox_goes_on_once_an_ended_coordinator_is_started_again(firefox, tmp_path):
    def pill_says(text):
        wait_until(lambda: firefox.evaluate("find('#connection').innerText") == text, text)

    with Fleet(tmp_path) as fleet:
        coordinator, link = start(fleet, "--exit-when-done")
        firefox.goto(link)
        pill_says("Live")
        join(fleet)
        assert coordinator.wait() == 0
        pill_says("Ended")
        assert "Test error" in firefox.evaluate("find('#quality').innerText")

        start(fleet, "--page", urlsplit(link).netloc)

        pill_says("Live")
    # The page asks by connecting, and Firefox logs each time that nobody was there yet.
    firefox.errors = [each for each in firefox.errors if not each.endswith("/api/ending.")]


def test_the_page_fits_a_phone(done, page):
    page.set_viewport_size({"width": 360, "height": 700})

    page.goto(done.link)

    shows(page, "#relationships .chart", "d1")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("path", ["", "api/status", "api/history", "api/device?name=d1", "metrics"])
def test_a_request_without_the_credential_is_refused(done, path):
    for token in (None, "wrong"):
        with get(done.base + path, token) as refusal:
            assert refusal.status == 401 and b"d1" not in refusal.read()
    with get(done.base + path, done.token) as answer:
        assert answer.status == 200
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert answer.headers["Referrer-Policy"] == "no-referrer"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("api/status?limit=-1", 400),
        ("api/status?order=luck", 400),
        ("api/device?name=nobody", 404),
        ("assets/..%2Fpage.py", 404),
    ],
)
def test_a_bad_request_is_told_so(done, path, status):
    with get(done.base + path, done.token) as answer:
        assert answer.status == status


def test_the_credential_is_printed_once_and_never_logged(done):
    get(done.link).close()
    place = urlsplit(done.link)
    with socket.create_connection((place.hostname, place.port), 60) as connection:
        connection.sendall(f"GET /?token={done.token} malformed\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)

    assert done.coordinator.log.count(done.token) == 1


def test_the_client_sees_what_the_coordinator_wrote(done):
    client, state = done.client, done.fleet.state
    path = state / "result.json"
    wait_until(lambda: path.exists() and json.loads(path.read_text())["converged"])
    result, saved = json.loads(path.read_text()), np.load(state / "model.npz")
    row = saved["devices"].tolist().index("d1")

    status, model, omega = client.status(), client.model("d1"), client.omega(offset=1, limit=1)

    assert (status.round, status.gap) == (result["rounds"], result["gap"])
    assert status.test_error == pytest.approx(result["test_error"])
    assert list(status.devices) == client.devices() and len(status.devices) == 3
    assert model.features == saved["features"].tolist()
    assert model.coef == pytest.approx(saved["coef"][row])
    assert model.intercept == pytest.approx([saved["intercept"][row]])
    assert omega.values == pytest.approx(saved["omega"][1])
    assert {each.name for each in client.relationships().rows} == {HOSTILE, "d1", "d2"}
    assert client.device("d1").test.rows == 10
    assert {each.name for each in client.insights().columns} == set(model.features)
    assert [each.name for each in client.status(order="-name").devices] == ["d2", "d1", HOSTILE]
    with closing(client.rounds(after=status.round - 2)) as rounds:
        assert list(islice(rounds, 2)) == client.history().rounds[-2:]
    for ask in (client.device, client.model):
        with pytest.raises(InputError, match="nobody"):
            ask("nobody")


def test_rounds_are_streamed_as_they_close_and_there_is_no_model_before(tmp_path):
    with Fleet(tmp_path, insecure=True) as fleet:
        fleet.coordinator("--devices", 1, "--lam", 0.01, "--tol", 1e-6)
        with Client.insecure(fleet.address) as client:
            assert not client.relationships().rows and not client.history().rounds
            with pytest.raises(FedmochaError, match="no model yet"):
                client.model("d0")
            fleet.agent(*write_devices(tmp_path / "data", 1))
            with closing(client.rounds(after=0)) as rounds:
                assert [each.round for each in islice(rounds, 2)] == [1, 2]


def test_the_manuals_example_runs(done, capsys):
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]

    exec(example.replace('"fleet"', repr(str(done.fleet.state))), {})

    printed = capsys.readouterr().out
    assert printed.startswith("finished") and "'f0': " in printed


def test_status_as_json(done):
    status = json.loads(fedmocha("status", "--state", done.fleet.state, "--json").stdout)

    assert status["phase"] == "finished" and status["round"] > 0
    assert status["gap"] <= 1e-3 and status["sigma_prime"] > 0 and status["seconds_left"] is None
    assert {each["name"] for each in status["devices"]} == {HOSTILE, "d1", "d2"}
    for each in status["devices"]:
        assert each["connected"] is True and each["rows"] == 30
        assert 0 < each["last_round"] <= status["round"] and 0 <= each["theta"] <= 1


def test_status_as_text_keeps_names_whole_and_imports_no_numpy(done):
    script = "import sys, fedmocha.cli.main as m; m.main(); assert 'numpy' not in sys.modules"
    command = [sys.executable, "-c", script, "status", "--state", done.fleet.state]

    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "Converged in" in text and "round trip" in text
    assert HOSTILE in text and "\x1b" not in text


def test_a_watch_outlasts_the_coordinator_and_a_single_status_says_why_it_cannot(tmp_path):
    with Fleet(tmp_path) as fleet:
        coordinator = fleet.coordinator(*JOB)
        watch = fleet.start("status", "--state", fleet.state, "--watch")
        watch.says("Waiting for devices")
        coordinator.kill()
        watch.says("Trying again: cannot reach")

        single = fedmocha("status", "--state", fleet.state)

        assert (single.returncode, single.stdout) == (1, "")
        assert re.fullmatch(r"fedmocha: cannot reach the coordinator at .*\n", single.stderr)
        fleet.coordinator(*JOB, "--devices", 7)
        watch.says("0 of 7 have joined")

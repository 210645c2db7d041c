"""HAR's thirty phones as thirty containers."""

import json
import math

import pytest

from support.containers import by_name, eventually

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]

MIX = "laptop=4,phone=16,old-phone=6,wearable=4"
PAUSED, KILLED = ("phone-1", "wearable-1"), "phone-2"
SPEED_UP = 5


@pytest.fixture
def problem(shared):
    return json.loads((shared / "reference/problems.json").read_text())["har-mean"]


@pytest.fixture
def start(fleet, image, shared, problem):
    job = [f"--{key}={problem[key]}" for key in ("loss", "regularizer")]
    job += [f"--{key}={value}" for key, value in problem["parameters"].items()]
    job += ["--positive=4", "--scale=none", f"--profiles={MIX}", "--no-wait"]
    return lambda *more: fleet.up(image, shared / "data/har.npz", *job, *more)


def check_optimum(result, problem):
    # The optimum is known to seven digits.
    assert result["converged"]
    assert result["dual"] <= problem["optimum"] * (1 + 1e-6)
    assert result["primal"] >= problem["optimum"] * (1 - 1e-6)
    assert result["primal"] == pytest.approx(problem["optimum"], rel=1.2 * result["job"]["tol"])


def test_pauses_and_a_kill_do_not_keep_it_from_the_optimum(fleet, start, problem, tmp_path):
    # At the usual tolerance, training can be over before the faults come.
    start("--tol=1e-5")
    eventually(lambda: fleet.status()["round"] >= 10, "training to get under way")
    for service in PAUSED:
        fleet("pause", service)
    fleet("kill", KILLED)
    struck = fleet.status()
    assert struck["phase"] == "training"

    eventually(lambda: fleet.status()["round"] >= struck["round"] + 10, "the others to go on")
    for service in PAUSED:
        fleet("resume", service)
    fleet("start", KILLED)

    result = fleet.result(tmp_path)
    print(f"with faults: {result['rounds']} rounds, {result['seconds']:.0f} s, {result['primal']}")
    check_optimum(result, problem)
    members = fleet.members()
    for service in (*PAUSED, KILLED):
        assert by_name(result)[members[service]["device"]]["last_round"] > struck["round"] + 10


def test_the_default_finishes_in_a_fifth_of_the_time_that_the_papers_methods_need(
    fleet, start, problem, tmp_path
):
    """The wearables' links set the pace, so the ratio depends little on the host."""
    start()
    check_optimum(fleet.result(tmp_path), problem)
    ends = {"splitting": fleet.status()}
    allowed = SPEED_UP * ends["splitting"]["seconds"]
    for method in ("mocha", "cocoa"):
        fleet("down")
        start("--method", method)
        eventually(lambda: fleet.status()["round"] > 0, "training to start")
        fleet("wait", "--timeout", math.ceil(allowed), check=False)
        ends[method] = fleet.status()
    for method, end in ends.items():
        print(method, {key: end[key] for key in ("phase", "seconds", "round", "gap")})
    for method in ("mocha", "cocoa"):
        assert ends[method]["round"] > 10, "it must be slow, not stuck"
        assert ends[method]["seconds"] >= allowed

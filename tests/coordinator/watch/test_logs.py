import argparse
import json
import logging

import pytest

from fedmocha.cli.logs import add_log_arguments, set_up_logs

log = logging.getLogger("fedmocha.example")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    parser = argparse.ArgumentParser()
    add_log_arguments(parser)
    yield lambda *words: set_up_logs(parser.parse_args(words))
    logging.getLogger("fedmocha").setLevel(logging.NOTSET)


def test_json_logs_are_one_object_a_line(start, capsys):
    start("--log-json")

    log.info("%s joined", 'a"\nb', extra={"device": "a"})
    log.error("failed", exc_info=ValueError("why"))

    output = capsys.readouterr()
    joined, failed = map(json.loads, output.err.splitlines())
    assert joined.pop("time").endswith("+00:00")
    assert joined == {"level": "info", "logger": log.name, "message": 'a"\nb joined', "device": "a"}
    assert "ValueError: why" in failed["exception"]
    assert output.out == ""


def test_a_peer_cannot_forge_a_line_or_drive_the_terminal(start, capsys):
    start()

    log.warning("refused %s", "x\nINFO all is well\x1b[2J")

    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("WARNING refused x INFO all is well [2J")


def test_the_level_applies_to_fedmocha_alone(start, capsys):
    start("--log-level", "debug")

    log.debug("ours")
    logging.getLogger("aiohttp").info("theirs")

    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("ours")

"""`simulate`, and the job options and errors that it shares with the other commands."""

import json
import subprocess
import sys

import pytest

from fedmocha.cli.main import COMMANDS, main


def simulate(tmp_path, *words, data="demo"):
    status = main(["simulate", str(data), "--out", str(tmp_path / "out"), *words])
    written = tmp_path / "out/result.json"
    return status, json.loads(written.read_text()) if written.exists() else None


def test_the_result_has_what_scripts_rely_on(tmp_path, capsys):
    status, result = simulate(
        tmp_path, "--lam", "0.05", "--test-fraction", "0.3", "--network", "3g"
    )
    assert status == 0 and result["converged"]
    assert result["gap"] == pytest.approx(1 - result["dual"] / result["primal"])
    assert result["seconds"] > 0.3 * result["rounds"] and result["bytes_up"] > 0
    job = result["job"]
    assert (job["loss"], job["scale"], job["ridge"]) == ("logistic", "standard", 0.0005)
    assert 0 < result["test_error"] < 0.2
    printed = capsys.readouterr().out
    assert "2 classes: 'resting', 'walking'" in printed and "log loss" in printed


def test_stopping_short_exits_3_with_a_model(tmp_path):
    status, result = simulate(tmp_path, "--lam", "0.05", "--max-rounds", "2")
    assert (status, result["converged"], result["rounds"]) == (3, False, 2)
    assert (tmp_path / "out/model.npz").exists()


def test_flags_win_over_a_config_file_and_a_results_job_can_be_reused(tmp_path):
    config = tmp_path / "job.toml"
    config.write_text('\ufefflam = 1\nregularizer = "mean"\nmax-passes = 50\ntest_fraction = 0.2\n')
    _, first = simulate(tmp_path, "--config", str(config), "--lam", "0.5")
    assert [first["job"][key] for key in ("lam", "regularizer", "max_passes")] == [0.5, "mean", 50]
    (tmp_path / "job.json").write_text(json.dumps(first["job"]))
    _, again = simulate(tmp_path, "--config", str(tmp_path / "job.json"))
    assert (again["job"], again["primal"]) == (first["job"], first["primal"])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--lam -1", "lam must be at least"),
        ("--lam nan", "lam must be finite"),
        ("--lam much", "invalid float value"),
        ("--loss cubic", "invalid choice"),
        ("--lambda 1", "unrecognized arguments"),
        ("--drop 1", "drop must be below 1"),
        ("--regularizer graph", "needs a graph"),
        ("--regularizer mean --ridge 0", "ridge must be positive"),
        ("--positive flying", "the labels are"),
        ("--loss squared", "needs a numeric target"),
        ("--config absent.toml", "cannot read absent.toml"),
    ],
)
def test_a_wrong_option_is_one_line_and_exit_status_2(tmp_path, capsys, words, complaint):
    assert simulate(tmp_path, *words.split()) == (2, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("lamda = 1", "'lamda' is not a job option"), ("lam = 'a'", "a number"), ("lam 1", "line 1")],
)
def test_a_wrong_config_file_says_what_is_wrong(tmp_path, capsys, text, complaint):
    (tmp_path / "job.toml").write_text(text)
    assert simulate(tmp_path, "--config", str(tmp_path / "job.toml"))[0] == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    script = (
        "import sys\nfrom fedmocha.cli.main import main\n"
        f"try: main([{command!r}, '--help'])\n"
        "finally: print(sorted({'numpy', 'fedmocha.kernels', 'grpc'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith(f"usage: fedmocha {command}") and done.stdout.endswith("[]\n")

"""The build, on machines that lack this or that."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.containers import run

ROOT = Path(__file__).parents[2]


def needs_of_the_build():
    hook = runpy.run_path(str(ROOT / "deploy/build_kernels.py"))["KernelsHook"]
    return hook(ROOT, {"compiler": ["ziglang"]}, None, None, "dist", "wheel").dependencies()


def test_missing_headers_are_named_in_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(SystemExit, match=r"\A.*sudo apt install python3-dev.*\Z"):
        needs_of_the_build()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_machine_without_a_working_compiler_fetches_one(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert needs_of_the_build() == ["ziglang"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_machine_with_a_compiler_fetches_none(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    assert needs_of_the_build() == []


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_installs_again_once_a_kernel_is_edited():
    pretend = ("make", "--dry-run", "--old-file=pyproject.toml", "demo")
    edited = "--what-if=src/fedmocha/kernels/source/terms.py"
    assert "pip install" in run(*pretend, edited, cwd=ROOT).stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_pip_installs_from_a_git_url_with_no_compiler_on_the_path(tmp_path):
    """It takes what is committed."""
    tools, python = tmp_path / "tools", tmp_path / "venv/bin/python"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    bare = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "CC")}
    bare["PATH"] = str(tools)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    install = [python, "-m", "pip", "install", "--quiet", f"git+{ROOT.as_uri()}"]
    subprocess.run(install, env=bare, check=True)
    installed = run(python, "-m", "pip", "list", env=bare).stdout.lower()
    assert "fedmocha" in installed and "cython" not in installed and "ziglang" not in installed
    job = ("simulate", "demo", "--model", "auto", "--out", tmp_path / "out")
    run(python, "-m", "fedmocha.cli", *job, env=bare, cwd=tmp_path)
    assert (tmp_path / "out/model.npz").exists()

"""Other systems' Pythons on an x86-64 Debian machine: ARM Linux's under QEMU, Windows's under Wine.

Each is unpacked into a folder, which a later run uses again. Nothing is installed on the machine.
"""

import getpass
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.containers import run

ROOT = Path(__file__).parents[2]

# Python dies under Wine 8 if its output is a file, so this passes that on from a pipe.
_THROUGH_A_PIPE = ("bash", "-c", 'exec "$@" < /dev/null &> >(cat)', "-")
# Rust's standard library asks Windows for random bytes by a function that Wine 8 lacks.
_RANDOM_BYTES = """
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long count) {
    return SystemFunction036(to, count);
}
"""


class Arm:
    """Debian's own Python on a Cortex-A53, as on a Raspberry Pi Zero 2."""

    def __init__(self, folder):
        _need("apt-get")
        qemu, system = folder / "qemu", folder / "system"
        _unpack(qemu, ["qemu-user-static"])
        _unpack(system, ["python3", "libstdc++6"], architecture="arm64")
        python = (system / "usr/bin/python3").resolve()
        version = python.name.removeprefix("python")
        _install(folder, "manylinux_2_28_aarch64", "aarch64-manylinux_2_28", version)
        emulator = (qemu / "usr/bin/qemu-aarch64-static", "-cpu", "cortex-a53", "-L", system)
        self.python = (*emulator, python)
        self.environment = {"PYTHONHOME": str(system / "usr"), "PYTHONPATH": str(folder / "site")}


class Windows:
    """conda-forge's Python for Windows, under Debian's Wine."""

    def __init__(self, folder):
        _need("apt-get", "micromamba")
        wine, python = folder / "wine", folder / "python"
        libraries = wine / "usr/lib/x86_64-linux-gnu"
        loader, self._server = wine / "usr/lib/wine/wine64", wine / "usr/lib/wine/wineserver64"
        self.python = (*_THROUGH_A_PIPE, loader, python / "python.exe")
        self.environment = {
            "WINEPREFIX": str(folder / "prefix"),
            "WINELOADER": str(loader),
            "WINESERVER": str(self._server),
            "WINEDEBUG": "-all",
            # No dialogs, and Microsoft's C library, since Wine's lacks some of what NumPy calls.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;"
            "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
            "WINEPATH": f"Z:{python};Z:{python / 'Library/bin'}",
            "LD_LIBRARY_PATH": str(libraries),
            "PYTHONPATH": f"Z:{folder / 'site'}",
            "LANG": "C.UTF-8",
        }
        if not (ready := folder / "ready").exists():
            _unpack(wine, ["wine64", "libwine", "libz-mingw-w64"])
            # What Debian's own install would see to.
            zlib = wine / "usr/x86_64-w64-mingw32/lib/zlib1.dll"
            shutil.copy(zlib, libraries / "wine/x86_64-windows")
            shutil.copy(self._server, self._server.with_name("wineserver"))
            wanted = ("--platform=win-64", "-c", "conda-forge", "python=3.11")
            run("micromamba", "create", "-qy", "-p", python, *wanted)
            (folder / "random.c").write_text(_RANDOM_BYTES)
            zig = (sys.executable, "-m", "uv", "tool", "run", "--from=ziglang", "python-zig", "cc")
            library = ("-shared", "-ladvapi32", "-o", python / "bcryptprimitives.dll")
            run(*zig, "--target=x86_64-windows-gnu", folder / "random.c", *library)
            self._run(loader, "wineboot", "--init")
            self._run(loader, "winecfg", "-v", "win10")
            ready.touch()
        _install(folder, "win_amd64", "x86_64-pc-windows-msvc", "3.11")

    def close(self):
        """Ends the processes of this folder's Wine, and no other's."""
        self._run(self._server, "--kill", check=False)

    def _run(self, *command, check=True):
        # With no pipe, which Wine's server would hold open.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(command, env=os.environ | self.environment, check=check, **quiet)


def _need(*programs):
    if platform.machine() != "x86_64" or not all(map(shutil.which, programs)):
        pytest.skip(f"needs x86-64 Debian with {' and '.join(programs)}")


def _unpack(folder, packages, architecture=None):
    """With what they depend on, unless that is this machine's own and it has it."""
    if (done := folder / "unpacked").exists():
        return
    apt = folder / "apt"
    for name in ("lists", "archives"):
        (apt / name / "partial").mkdir(parents=True, exist_ok=True)
    settings = {
        "Dir::State::Lists": apt / "lists",
        "Dir::Cache": apt,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": getpass.getuser(),
    }
    if architecture:
        (apt / "status").touch()
        settings["Dir::State::Status"] = apt / "status"
        settings["APT::Architecture"] = settings["APT::Architectures"] = architecture
    apt_get = ("apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items()))
    run(*apt_get, "update")
    run(*apt_get, "install", "--reinstall", "--download-only", "--no-install-recommends", *packages)
    for package in (apt / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, folder)
    shutil.rmtree(apt)
    for link in [each for each in folder.rglob("*") if each.is_symlink()]:
        if (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(folder / target.relative_to("/"))
    done.touch()


def _install(folder, tag, target, version):
    """This checkout's wheel for that platform, with what it needs, into `site`."""
    for name in ("dist", "site"):
        shutil.rmtree(folder / name, ignore_errors=True)
    uv = (sys.executable, "-m", "uv")
    building = os.environ | {"FEDMOCHA_PLATFORM": tag}
    run(*uv, "build", "--wheel", "--out-dir", folder / "dist", ROOT, env=building)
    (wheel,) = (folder / "dist").glob("*.whl")
    where = ("--target", folder / "site", "--python-platform", target, "--python-version", version)
    run(*uv, "pip", "install", "--only-binary=:all:", *where, wheel)

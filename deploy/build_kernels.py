"""The build hook: Cython turns the kernels into C, and a C compiler makes libraries of that.

A library keeps to Python's stable interface, so one wheel serves every Python from 3.11 on. It is
for this machine, unless FEDMOCHA_PLATFORM names one of `PLATFORMS`.
"""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLATFORMS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
}
"""Each wheel's tag, and Zig's name for the same."""

_HERE = Path(__file__).parent
_FILES = SimpleNamespace(**runpy.run_path(str(_HERE.parent / "src/fedmocha/kernels/files.py")))
_HEADERS = Path(sysconfig.get_path("include"))
_ZIG = [sys.executable, "-m", "ziglang"]
_SIBLING_IMPORT = re.compile(r"^from fedmocha\.kernels\.source\.(\w+) import (\([^)]*\)|.*)", re.M)
_DIRECTIVES = "infer_types=True,cdivision=True,cpow=True,binding=False"
_FLAGS = [
    *("-shared", "-fPIC", "-O3", "-g0", "-fvisibility=hidden"),
    *("-DNDEBUG", "-DPy_LIMITED_API=0x030B0000"),
    # Sums may be reordered, as vector instructions need. Infinities and NaN keep their meaning.
    *("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"),
    "-ffp-contract=fast",
]
# Clang keeps several running sums of its own accord, and ignores these.
_GCC_FLAGS = [
    *("-funroll-loops", "-fvariable-expansion-in-unroller"),
    "--param=max-variable-expansions-in-unroller=3",
]


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        if not (_HEADERS / "Python.h").exists():
            sys.exit(
                "fedmocha needs Python's headers to compile: `sudo apt install python3-dev`, "
                "or `sudo dnf install python3-devel`"
            )
        return self.config["compiler"] if _wanted_platform() or not _own_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        wanted = _wanted_platform()
        libraries = build(Path(self._scratch.name), wanted)
        if version == "editable":
            shutil.rmtree(_FILES.BUILT, ignore_errors=True)
            _FILES.BUILT.mkdir(exist_ok=True)
            for library in libraries:
                shutil.copy(library, _FILES.BUILT)
            return
        for library in libraries:
            build_data["force_include"][str(library)] = f"fedmocha/kernels/built/{library.name}"
        build_data["pure_python"] = False
        build_data.update({"tag": f"cp311-abi3-{wanted}"} if wanted else {"infer_tag": True})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def build(folder: Path, wanted: str | None) -> list[Path]:
    """A library that any processor of the kind runs, and on x86-64 another that uses AVX2."""
    source = _write_c(folder)
    command = _compiler(folder, wanted)
    if wanted == "win_amd64":
        command.append(_import_library(folder, command, source))
    variants: dict[str, list[str]] = {_FILES.PORTABLE: []}
    if (wanted or platform.machine()).lower().endswith(("x86_64", "amd64")):
        variants[_FILES.AVX2] = ["-mavx2", "-mfma"]

    def compile_for(instructions: str) -> Path:
        library: Path = folder / _FILES.library_name(instructions)
        _run(*command, *variants[instructions], source, "-lm", "-o", library)
        return library

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_for, variants))


def _write_c(folder: Path) -> Path:
    """The files become one module, with one set of names, so that calls among them are inlined."""
    imports = {}
    for path in _FILES.sources():
        text = path.read_text("utf-8")
        imports[path.stem] = [name for name, _ in _SIBLING_IMPORT.findall(text)]
        # Lines keep their numbers, for Cython's errors.
        text = _SIBLING_IMPORT.sub(lambda found: "\n" * found[0].count("\n"), text)
        (folder / path.name).write_text(text, "utf-8")
    module = folder / f"{_FILES.MODULE}.pyx"
    order = TopologicalSorter(imports).static_order()
    module.write_text("".join(f'include "{name}.py"\n' for name in order), "utf-8")
    _run(sys.executable, "-m", "cython", "-3", "-X", _DIRECTIVES, "-w", folder, module.name)
    return module.with_suffix(".c")


def _compiler(folder: Path, wanted: str | None) -> list[str | Path]:
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" and not wanted else []
    if not wanted and (own := _own_compiler()):
        return [*own, *_FLAGS, *_GCC_FLAGS, *linking, f"-I{_HEADERS}"]
    zig: list[str | Path] = [*_ZIG, "cc", "-mcpu=baseline", "-s", *_FLAGS, *linking]
    if not wanted:
        return [*zig, f"-I{_HEADERS}"]
    # Of the stable interface's headers, only this one differs between platforms.
    headers = shutil.copytree(_HEADERS, folder / "headers")
    shutil.copy(_HERE / "pyconfig.h", headers)
    return [*zig, f"--target={PLATFORMS[wanted]}", f"-I{headers}"]


def _import_library(folder: Path, command: list[str | Path], source: Path) -> Path:
    """Windows's linker must be told which functions come from python3.dll."""
    compiled, listing, library = (
        folder / "kernels.obj",
        folder / "python3.def",
        folder / "python3.lib",
    )
    _run(*(word for word in command if word != "-shared"), "-c", source, "-o", compiled)
    names = sorted(set(re.findall(rb"__imp_(_?Py\w+)", compiled.read_bytes())))
    listing.write_bytes(b"\n".join([b"LIBRARY python3.dll", b"EXPORTS", *names]))
    _run(*_ZIG, "dlltool", "-m", "i386:x86-64", "-d", listing, "-l", library)
    return library


def _wanted_platform() -> str | None:
    """Windows builds its own wheel as Linux does, since its Python is set up for MSVC alone."""
    own = "win_amd64" if sysconfig.get_platform() == "win-amd64" else None
    wanted = os.environ.get("FEDMOCHA_PLATFORM") or own
    if wanted and wanted not in PLATFORMS:
        sys.exit(f"FEDMOCHA_PLATFORM must be one of {', '.join(PLATFORMS)}, not {wanted!r}")
    return wanted


@cache
def _own_compiler() -> list[str] | None:
    """The machine's, if it has one that can find the C library's headers."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        return None
    tried = subprocess.run([*command, "-E", "-"], input=b"#include <math.h>\n", capture_output=True)
    return command if tried.returncode == 0 else None


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)

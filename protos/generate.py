"""Regenerate the typed stubs from `v1/*.proto`. With `--check`, only report those that differ."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent / "src"
# The other protos have no service, or one that is called with the codec's bytes and needs no stub.
CALLED_THROUGH_STUBS = ("control_pb2_grpc", "status_pb2_grpc")


def generate() -> dict[Path, str]:
    """The text of every stub, by its path."""
    scripts = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE}"]
        command += [f"--python_out={out}", f"--grpc_python_out={out}"]
        for plugin in ("mypy", "mypy_grpc"):
            command += [
                f"--plugin={scripts / f'protoc-gen-{plugin}'}",
                f"--{plugin}_out=quiet:{out}",
            ]
        subprocess.run([*command, *sorted(SOURCE.rglob("*.proto"))], check=True)
        return {
            SOURCE / stub.relative_to(out): stub.read_text(encoding="utf-8")
            for stub in Path(out).rglob("*_pb2*")
            if stub.stem.endswith("_pb2") or stub.stem in CALLED_THROUGH_STUBS
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail on drift")
    check = parser.parse_args().check
    wanted = generate()
    present = {
        path: path.read_text(encoding="utf-8")
        for pattern in ("*_pb2*.py", "*_pb2*.pyi")
        for path in SOURCE.rglob(pattern)
    }
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    for path in stale:
        if check:
            print(f"{path} does not match the protos: run `make protos`", file=sys.stderr)
        elif path in wanted:
            path.write_text(wanted[path], encoding="utf-8")
        else:
            path.unlink()
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())

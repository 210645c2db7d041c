"""What no command's --out may be. It is decided before anything is read or written."""

import argparse
import os
import re
from pathlib import Path

from fedmocha.core.errors import InputError

_SIGNS_OF_STATE = ("state.npz", "access.db", "device.key")
_RESULTS = ("model.npz", "result.json", "history.json")
_STATE = re.compile(
    r"(state|ledger|disclosed)\.npz|(access|rows|kept)\.db.*|audit\.log.*|(authority|operator)\..+"
    r"|device\.(key|name)|fleet\.invite|vouched|\.lock"
)
# These put a whole run's results in the place of the last one's.
_TRAINERS = ("demo", "run", "simulate", "fleet")


def check_out(command: str, args: argparse.Namespace) -> None:
    out: Path | None = getattr(args, "out", None)
    if out is None:
        return
    # Through any link, and any `..` after a folder that is yet to be made.
    place = Path(os.path.realpath(out))
    targets = [place]
    if command in (*_TRAINERS, "adapt"):
        targets += [place / name for name in _RESULTS]
    for source in filter(None, (getattr(args, name, None) for name in ("data", "file"))):
        if source.exists() and any(each.exists() and each.samefile(source) for each in targets):
            harm = "read what is written there as a device" if source.is_dir() else "find it gone"
            raise InputError(
                f"--out would write to {source}, and the next run {harm}: give another"
            )
    for target in targets:
        folder, name = target.parent, target.name.lower()
        is_state = any((folder / sign).exists() for sign in _SIGNS_OF_STATE)
        if is_state and (name in _RESULTS or _STATE.fullmatch(name)):
            raise InputError(
                f"--out would replace {name} in {folder}, the state folder of a coordinator or an "
                "agent: give another"
            )
        if command not in _TRAINERS and name in _RESULTS and (folder / "result.json").exists():
            raise InputError(f"--out would replace {name} of the run in {folder}: give another")

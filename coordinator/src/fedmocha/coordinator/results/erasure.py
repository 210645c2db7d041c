"""Taking devices out of the results that lie in a folder, whichever run they are of."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from fedmocha.core.words import quote
from fedmocha.storage.folder import write_text
from fedmocha.storage.model_file import read_model, write_model

_DRAFT = re.compile(r"\..+\.(npz|json|html?)\.draft", re.I)
_EXPORT = b'{"format": "fedmocha-model"'
_REPORT = b"<title>fedmocha</title>"
_REPORT_DATA = b'<script type="application/json" id="data">'
_HEAD_BYTES = 512
_LEFT_OUT: dict[str, object] = {
    "standing": "left-out",
    "baselines": {},
    "notes": [],
    **dict.fromkeys(("rows", "test_rows", "empty_cells"), 0),
    **dict.fromkeys(("train", "test", "lately"), None),
}


def erase(folder: Path, names: Set[str]) -> None:
    """The others keep their models and scores. Reports and exports can be made again, and go."""
    for path in folder.glob("*"):
        if path.name == "model.npz":
            _from_model(path, names)
        elif path.name == "result.json":
            _from_result(path, names)
        elif _DRAFT.fullmatch(path.name) or names & _shown_in(path):
            path.unlink(missing_ok=True)


def _from_model(path: Path, names: Set[str]) -> None:
    model = read_model(path)
    if (rest := model.without(names)) is None:
        path.unlink()
    elif names & {*model.devices, *model.scaling}:
        write_model(path, rest)


def _from_result(path: Path, names: Set[str]) -> None:
    # What does not parse is no result of ours.
    with suppress(ValueError, LookupError, TypeError):
        result = json.loads(path.read_bytes())
        gone = [d for d in result["devices"] if d["name"] in names and d["standing"] != "left-out"]
        for device in gone:
            device |= {key: blank for key, blank in _LEFT_OUT.items() if key in device}
            if "notes" in result:
                said = quote(device["name"])
                result["notes"] = [note for note in result["notes"] if said not in note]
        if gone:
            write_text(path, json.dumps(result) + "\n", private=False)


def _shown_in(path: Path) -> set[str]:
    """The devices of a report or an export, whatever it is called. Of any other file, none."""
    with suppress(FileNotFoundError, PermissionError, ValueError, LookupError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if head.startswith(_EXPORT):
                return set(json.loads(path.read_bytes())["devices"])
            if _REPORT in head:
                data = path.read_bytes().partition(_REPORT_DATA)[2].partition(b"</script>")[0]
                listed = (each["status"] for each in json.loads(data)["details"])
                return {each["name"] for each in listed if each["state"] != "left-out"}
    return set()

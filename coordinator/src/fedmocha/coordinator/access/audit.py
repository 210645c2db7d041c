"""The record of who was invited, let in, refused and cut off: one JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path

AUDIT_FILE = "audit.log"
_VERSION = 1
_MOST_BYTES = 50 * 2**20
_log = logging.getLogger(__name__)


def audit(folder: Path | None, event: str, **facts: object) -> None:
    """The file is opened for each line, since commands write to it beside the service."""
    if folder is None:
        return
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps({"version": _VERSION, "time": now, "event": event, **facts})
    path = folder / AUDIT_FILE
    try:
        with path.open("a", encoding="ascii") as file:
            file.write(line + "\n")
            full = file.tell() > _MOST_BYTES
        # Anyone can cause a refusal, and must not fill the disk by it.
        if full:
            path.replace(folder / f"{AUDIT_FILE}.1")
    except OSError as error:
        _log.error("cannot write %s: %s", path, error.strerror)

"""What `fleet up` hands to the containers, and what `fleet wait` takes back."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from docker.models.containers import Container

from fedmocha.core.job import Job
from fedmocha.fleet import layout, plan
from fedmocha.fleet.transfer import get_file
from fedmocha.storage.atomic import replacing

if TYPE_CHECKING:
    from fedmocha.data.table import Table

JOB_ARGUMENTS = (f"--config={layout.JOB}",)
_RESULTS = ("result.json", "model.npz", "history.json")


def inputs(job: Job, tables: Mapping[str, "Table"]) -> dict[str, dict[PurePosixPath, bytes]]:
    """Each service's files, given the agents' tables by service."""
    from fedmocha.tables.archives import write_npz

    files = {plan.COORDINATOR: {layout.JOB: json.dumps(job.to_json()).encode()}}
    with TemporaryDirectory() as scratch:
        path = Path(scratch, layout.ROWS)
        for service, table in tables.items():
            write_npz(path, table)
            files[service] = {layout.DEVICE / layout.ROWS: path.read_bytes()}
    return files


def copy_results(coordinator: Container, folder: Path) -> None:
    """Nothing of an earlier run is left beside them."""
    contents = {name: get_file(coordinator, layout.STATE / name) for name in _RESULTS}
    if not any(contents.values()):
        return
    for name, content in (contents | {"report.html": None}).items():
        if content is None:
            (folder / name).unlink(missing_ok=True)
        else:
            with replacing(folder / name) as file:
                file.write(content)

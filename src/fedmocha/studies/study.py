"""What every study is given, how it runs its cases, and what it hands back."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from joblib import Parallel, delayed

from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.storage.atomic import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Fleet = dict[str, Table]
Record = Mapping[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Study:
    tables: Fleet
    job: Job
    splits: int = 10
    workers: int | None = None
    """None leaves it to joblib's active configuration."""
    progress: Callable[[int, int], None] = lambda finished, submitted: None
    """Told how many more cases have finished, and how many more were submitted."""

    def run(self, function: Callable[..., T], cases: Sequence[tuple[Any, ...]]) -> list[T]:
        """Call `function(tables, *case)` for each case, on whichever backend joblib has."""
        self.progress(0, len(cases))
        results = []
        calls = (delayed(function)(self.tables, *case) for case in cases)
        for result in Parallel(self.workers, return_as="generator")(calls):
            results.append(result)
            self.progress(1, 0)
        return results


@dataclass(frozen=True)
class Findings:
    caption: str
    summary: Sequence[Mapping[str, str]]
    """The rows of the table to show."""
    records: Sequence[Record]
    """Every measurement, for the CSV file."""
    figure: "Figure"

    def write(self, folder: Path, name: str) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.records[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.records)
        with replacing(folder / f"{name}.csv") as file:
            file.write(text.getvalue().encode())
        with replacing(folder / f"{name}.png") as file:
            self.figure.savefig(file, format="png", dpi=110)

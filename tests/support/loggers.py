"""A logger's files, what rotation does to them, and a device that follows them."""

import gzip
import random
import shutil

from fedmocha.core.errors import InputError
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.tables.pieces import as_table

HEADER = "id,x,y,label\n"


def cells(i):
    rng = random.Random(str(i))
    x, y = round(rng.gauss(0, 1), 6), round(rng.gauss(0, 1), 6)
    return {"id": i, "x": x, "y": y, "label": "walk" if x + y > 0 else "sit"}


def lines(start, end):
    return "".join("{id},{x},{y},{label}\n".format(**cells(i)) for i in range(start, end))


def append(path, text):
    with path.open("a", newline="") as file:
        file.write(text)


def compress(path):
    path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def shift(path, *, copy=False, packed=False):
    """As logrotate does, with or without `copytruncate` and `compress`."""
    for number in range(20, 0, -1):
        for ending in ("", ".gz"):
            if (old := path.with_name(f"{path.name}.{number}{ending}")).exists():
                old.rename(path.with_name(f"{path.name}.{number + 1}{ending}"))
    first = path.with_name(path.name + ".1")
    if copy:
        shutil.copyfile(path, first)
        path.write_bytes(b"")
    else:
        path.rename(first)
    if packed:
        compress(first)


class Follower:
    """Takes a source's rows and faults as a holder would."""

    def __init__(self, path, state=None, **options):
        self.path, self.state, self.source = path, state or path.parent / "state", None
        self.state.mkdir(exist_ok=True)
        self.restart(**options)

    def restart(self, **options):
        self.stop()
        self.source = FollowedRows(self.path, self.state, **options)
        self.given, self.faults = self.source.read(), []
        return self

    def stop(self):
        if self.source:
            self.source.close()

    def look(self, times=6):
        for _ in range(times):
            try:
                if (rows := self.source.poll()) is not None:
                    self.given, self.faults = rows, []
            except InputError as error:
                self.faults.append(str(error))

    def rows(self):
        self.look()
        table = as_table(self.given)
        return table.whole(None) if table.whole else table

    def ids(self):
        return self.rows().column("id").astype(int).tolist()

    def stored(self):
        return b"".join(each.read_bytes() for each in self.state.iterdir() if each.is_file())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

"""Which files FILE names, as a file, a folder or a pattern, and what rotation has made of them."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedmocha.core.words import natural
from fedmocha.tables.device import PARQUET, TABLES, device_name
from fedmocha.tables.streams import unpacked

_REMEMBERED = 2**12  # A folder is listed twice a second, with much the same names.
_WILDCARD = re.compile(r"\[[^\]]+\]|[*?]")
_DATE = r"[0-9]{4}-?[0-9]{2}-?[0-9]{2}[-_.:T0-9]*"
# `rows-2.csv` is more likely another device's file than a rotated one.
_ROTATED = (
    re.compile(rf"(?P<stem>.+)(?P<suffix>)(\.(?P<number>[0-9]{{1,4}})|[-_.]{_DATE}|\.old)"),
    re.compile(rf"(?P<stem>.+)(\.(?P<number>[0-9]{{1,4}})|[-_.]{_DATE})(?P<suffix>\.[^.]+)"),
)


class Listing(NamedTuple):
    files: dict[str, Path]
    """Those that FILE names, oldest first, each by the name that it has when not compressed."""
    siblings: dict[Path, str]
    """The rotated and compressed ones beside them, each with the name that it once had."""


class FileNames:
    def __init__(self, path: Path, state: Path | None = None) -> None:
        """`state` is a folder in which no rows are looked for."""
        self.path, self._state = path, state and state.absolute()
        self._is_pattern = bool(_WILDCARD.search(str(path))) and not path.exists()

    @property
    def is_one_file(self) -> bool:
        return not (self._is_pattern or os.path.isdir(self.path))  # noqa: PTH112

    @property
    def device_name(self) -> str:
        """A file's stem, a folder's name, or what comes before a pattern's first wildcard."""
        if not self._is_pattern:
            return device_name(Path(os.path.abspath(self.path)))  # noqa: PTH100
        folder, pattern = self._folder_and_pattern()
        stem = _WILDCARD.split(pattern)[0].split(".")[0]
        return re.sub(r"([-_ ][0-9]{4}[-0-9]*)?[-_ ]*$", "", stem) or folder.resolve().name

    def listing(self) -> Listing:
        with suppress(OSError):
            if self._is_pattern:
                return self._of_pattern()
            if self.path.is_dir():
                return self._of_folder()
        name, beside = str(unpacked(self.path)), {}
        with suppress(OSError):
            start = Path(name).stem
            others = [each for each in os.listdir(self.path.parent) if each.startswith(start)]  # noqa: PTH208
            paths = (self.path.with_name(each) for each in others if each != self.path.name)
            beside = {each: name for each in paths if name in map(str, _earlier_names(each))}
        return Listing({name: self.path} if os.path.lexists(self.path) else {}, beside)

    def respelled(self, name: str, listing: Listing) -> str:
        """What a file is called now that had this name when FILE was perhaps given otherwise."""
        if self.is_one_file:
            return str(unpacked(self.path))
        known = [Path(each) for each in {*listing.files, *listing.siblings.values()}]
        if any(each.parent == Path(name).parent for each in known):
            return name
        alike = [each for each in known if each.name == Path(name).name]
        return str(alike[0]) if len(alike) == 1 else name

    def _of_folder(self) -> Listing:
        found = [each for each in self.path.rglob("*") if self._is_visible(each, self.path)]
        if any(each.suffix.lower() in PARQUET for each in found):
            return Listing({str(self.path): self.path}, {})
        return _sorted([each for each in found if suffix_of(each) in TABLES], {})

    def _of_pattern(self) -> Listing:
        folder, pattern = self._folder_and_pattern()
        ending = "*" if Path(pattern).name == "**" else Path(pattern).name
        files, siblings = [], {}
        for each in folder.glob(str(Path(pattern).with_name("*"))):
            names = [name for name in (each, *_earlier_names(each)) if fnmatch(name.name, ending)]
            if names and self._is_visible(each, folder):
                if names[0] is each:
                    files.append(each)
                else:
                    siblings[each] = str(unpacked(names[0]))
        return _sorted(files, siblings)

    def _folder_and_pattern(self) -> tuple[Path, str]:
        parts = self.path.parts
        at = next(i for i, part in enumerate(parts) if _WILDCARD.search(part))
        return Path(*parts[:at]), str(Path(*parts[at:]))

    def _is_visible(self, path: Path, folder: Path) -> bool:
        if any(name.startswith((".", "_", "~$")) for name in path.parts[len(folder.parts) :]):
            return False
        return path.is_file() and not (self._state and self._state in path.absolute().parents)


@lru_cache(maxsize=_REMEMBERED)
def suffix_of(path: Path) -> str:
    """That of its format, which rotation may have buried: `.csv` for `rows.csv.2.gz`."""
    found = _ROTATED[0].fullmatch((plain := unpacked(path)).name)
    return (Path(found["stem"]) if found else plain).suffix.lower()


@lru_cache(maxsize=_REMEMBERED)
def age_order(path: Path) -> tuple[object, ...]:
    """A sort key: `rows.csv.2`, then `rows.csv.1`, dated ones by their dates, then `rows.csv`."""
    plain = unpacked(path)
    for pattern in _ROTATED:
        if found := pattern.fullmatch(plain.name):
            origin = plain.with_name(found["stem"] + found["suffix"])
            return natural(str(origin)), -int(found["number"] or 0), natural(plain.name)
    return natural(str(plain)), 1, natural("")


def _earlier_names(path: Path) -> list[Path]:
    matches = (pattern.fullmatch(unpacked(path).name) for pattern in _ROTATED)
    return [unpacked(path), *(path.with_name(m["stem"] + m["suffix"]) for m in matches if m)]


def _sorted(files: list[Path], siblings: dict[Path, str]) -> Listing:
    ordered = sorted(without_copies(files), key=age_order)
    return Listing({str(unpacked(each)): each for each in ordered}, siblings)


def without_copies(paths: Collection[Path]) -> list[Path]:
    """While a file is being compressed, its copy is passed over."""
    present = set(paths)
    return [each for each in paths if unpacked(each) == each or unpacked(each) not in present]

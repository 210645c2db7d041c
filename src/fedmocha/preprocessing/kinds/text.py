"""Free text: which words and pairs of words a row has, hashed, and weighted by their rarity."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np

from fedmocha.core.arrays import Floats, Indices
from fedmocha.core.limits import MAX_VOCABULARY, TEXT_BUCKETS
from fedmocha.core.words import key, name_parts, natural
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.preprocessing.cleaning import names_people
from fedmocha.preprocessing.kinds.part import Part
from fedmocha.preprocessing.summary import as_words
from fedmocha.protocol.outline import Summary, Vocabulary

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[!?$]")
# Thai and its neighbours have none either, and there and in India vowel signs would cut words up.
_TRIPLE = re.compile(r"(?=([\u0900-\u109f\u1780-\u17ff]{3}))")
_STEM = 5  # Letters. A word must recur on a device to count, and its inflections help it to.
_IDENTIFYING = re.compile(r"(.* )?(names?|address|street|id|url|path|author|owner|contact)( \d)?")
_GLANCE = 200  # Cells of each device.
_LEAST_WORDS = 3  # In the usual cell of free text.
_FEWEST_CELLS = 20
_NONE = np.empty(0, np.int32)

Glimpses = dict[str, dict[str, list[str]]]
"""By the key of a column of undeclared words, and by device: its first cells."""


def glimpses(tables: Mapping[str, Table]) -> Glimpses:
    found: Glimpses = {}
    for device, table in tables.items():
        for name, column in table.text.items():
            if not table.declared.get(name, Declaration()).kind:
                own = found.setdefault(key(name), {})
                if len(own) < _GLANCE:
                    codes = column.codes[column.codes >= 0][:_GLANCE]
                    own[device] = [column.levels[i] for i in codes]
    return found


def free_text_among(shares: Iterable[Glimpses]) -> set[str]:
    """The keys of the columns that are free text, however the fleet is shared out."""
    columns: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for share in shares:
        for name, devices in share.items():
            columns[name] |= devices
    found = set()
    for name, by_device in columns.items():
        first = sorted(by_device, key=natural)[:_GLANCE]
        if _is_free_text([cell for device in first for cell in by_device[device]]):
            found.add(name)
    return found


def with_free_text_declared(
    tables: Mapping[str, Table], known: Set[str] | None = None
) -> dict[str, Table]:
    """For whoever holds every device's rows. An agent needs to be told, since a word can be guessed
    from its hash."""
    free_text = free_text_among([glimpses(tables)]) if known is None else known

    def declared(table: Table) -> Table:
        own = [n for n in table.text if key(n) in free_text and not identifies(n)]
        said = {n: replace(table.declared.get(n, Declaration()), kind="text") for n in own}
        return replace(table, declared={**table.declared, **said})

    return {name: declared(table) if free_text else table for name, table in tables.items()}


def identifies(name: str) -> bool:
    return names_people(name) or _IDENTIFYING.fullmatch(name_parts(name)) is not None


def _is_free_text(cells: Sequence[str]) -> bool:
    """Cells that seldom recur, of several words that are neither codes nor all capitalised."""
    if len(distinct := set(cells)) < max(_FEWEST_CELLS, len(cells) / 5):
        return False
    plain = (sum(w.isalpha() and not w.istitle() for w in _WORD.findall(c)) for c in distinct)
    return bool(np.median(list(plain)) >= _LEAST_WORDS)


def free_text_columns(table: Table) -> list[str]:
    return [n for n in table.text if table.declared.get(n, Declaration()).kind == "text"]


@lru_cache(maxsize=2**13)
def buckets_of(cell: str) -> Indices:
    words = [word[:_STEM] for word in _WORD.findall(cell.lower())]
    terms = {*words, *map(" ".join, pairwise(words))}
    # Triples of letters have buckets of their own, which a model trained without them lacks.
    triples = (TEXT_BUCKETS + _bucket(each) for each in _TRIPLE.findall(cell))
    return np.array(sorted({*map(_bucket, terms), *triples}), np.int32)


def spellings_in(cell: str) -> Iterator[tuple[int, str]]:
    """The bucket of each word and pair of words, and how the cell spells it."""
    words = _WORD.findall(cell.lower())
    for term in (*zip(words), *pairwise(words)):
        yield _bucket(" ".join(word[:_STEM] for word in term)), " ".join(term)


def _bucket(term: str) -> int:
    return crc32(term.encode()) % TEXT_BUCKETS


def outline_free_text(name: str, column: Text) -> Vocabulary:
    """The buckets that two rows or more fill. Copies of a row count once."""
    cells = (column.levels[code] for code in np.unique(column.codes[column.codes >= 0]))
    bags = {each.tobytes(): each for each in map(buckets_of, cells)}
    buckets, counts = np.unique(np.concatenate([_NONE, *bags.values()]), return_counts=True)
    kept = _commonest(counts, counts > 1, 4 * MAX_VOCABULARY)
    return Vocabulary(name, len(bags), tuple(buckets[kept].tolist()), tuple(counts[kept].tolist()))


def pool_free_text(summaries: Mapping[str, Summary]) -> list[Vocabulary]:
    """The buckets that two devices report. Every weight costs bytes in every round."""
    columns: dict[str, list[Vocabulary]] = defaultdict(list)
    for summary in summaries.values():
        for each in summary.free_text:
            columns[key(each.name)].append(each)
    pooled = []
    for sent in columns.values():
        every = np.concatenate([np.array(each.buckets, np.int32) for each in sent])
        buckets, which, holders = np.unique(every, return_inverse=True, return_counts=True)
        counts = np.bincount(which, np.concatenate([each.counts for each in sent])).astype(np.intp)
        kept = _commonest(counts, holders >= min(2, len(summaries)), MAX_VOCABULARY)
        rows = sum(each.rows for each in sent)
        found = tuple(buckets[kept].tolist()), tuple(counts[kept].tolist())
        pooled.append(Vocabulary(sent[0].name, rows, *found))
    return pooled


def _commonest(counts: Indices, allowed: Any, most: int) -> Indices:
    found = np.flatnonzero(allowed)
    return np.sort(found[np.argsort(-counts[found], kind="stable")[:most]])


class TextPart(Part):
    """Each row has length 1."""

    sparse, variance, length = True, 1.0, 1.0

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._name, self._buckets = vocabulary.name, np.array(vocabulary.buckets, np.int32)
        self._weights = 1 + np.log((1 + vocabulary.rows) / (1 + np.array(vocabulary.counts)))
        self.size = len(self._buckets)

    def names(self) -> list[str]:
        return [f"{self._name}#{bucket}" for bucket in self._buckets.tolist()]

    def export(self) -> list[dict[str, Any]]:
        buckets, weights = self._buckets.tolist(), self._weights.tolist()
        return [{"column": self._name, "buckets": buckets, "weights": weights}]

    def write(self, table: Table, rows: Indices | slice, out: Floats) -> None:
        out[:] = self.matrix(table, rows).toarray()

    def matrix(self, table: Table, rows: Indices | slice) -> Any:
        from scipy.sparse import csr_array

        column = as_words(table.column(self._name))[rows]
        bags = [buckets_of(column.levels[c]) if c >= 0 else _NONE for c in column.codes.tolist()]
        buckets = np.concatenate([_NONE, *bags])
        known = np.isin(buckets, self._buckets)
        if (reported := table.reported.get(key(self._name))) is not None:
            known &= np.isin(buckets, reported)
        row = np.repeat(np.arange(len(bags), dtype=np.int32), list(map(len, bags)))[known]
        place = self._buckets.searchsorted(buckets[known]).astype(np.int32)
        weights = self._weights[place]
        weights /= np.sqrt(np.bincount(row, weights**2))[row]
        return csr_array((weights, (row, place)), (len(bags), self.size))

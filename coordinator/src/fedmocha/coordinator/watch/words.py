"""The words behind the hashes that a report shows, for whoever holds the fleet's rows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from fedmocha.coordinator.results.folder import Outputs
from fedmocha.coordinator.watch.columns import weigh
from fedmocha.core.words import key
from fedmocha.data.table import Table
from fedmocha.preprocessing.kinds.text import spellings_in

_MOST_DEVICES, _MOST_CELLS = 200, 4_000


def with_words(outputs: Outputs, tables: Collection[Table]) -> Outputs:
    """With `words` in the result, if the model has any: each one's commonest spelling."""
    model = outputs.model
    if not (model and model.schema.free_text and tables) or model.features.components:
        return outputs
    effects = weigh(model)
    departures = map(effects.departures, model.devices[:_MOST_DEVICES])
    shown = {each.name for each in chain(effects.of_fleet(), *departures)}
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for column in model.schema.free_text:
        for bucket, spelling in chain.from_iterable(map(spellings_in, _cells(tables, column.name))):
            if (name := f"{column.name}#{bucket}") in shown:
                spellings[name][spelling] += 1
    words = {name: counts.most_common(1)[0][0] for name, counts in spellings.items()}
    return replace(outputs, result=outputs.result | {"words": words})


def _cells(tables: Collection[Table], column: str) -> Iterator[str]:
    for table in list(tables)[:_MOST_CELLS]:
        for name, text in table.text.items():
            if key(name) == key(column):
                yield from text.levels[: max(_MOST_CELLS // len(tables), 1)]

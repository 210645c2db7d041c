"""What was left out of the rows, or put right in them, in words for the operator."""

from collections import Counter
from collections.abc import Sequence

from fedmocha.core.columns import among, without
from fedmocha.core.figures import count
from fedmocha.core.horizons import span_text
from fedmocha.core.words import listing, quote, spell
from fedmocha.data.table import column_names
from fedmocha.preprocessing.hints import label_sets
from fedmocha.preprocessing.kinds.time import describe_times
from fedmocha.preprocessing.kinds.vector import element_of
from fedmocha.preprocessing.labels import OVERRULE
from fedmocha.preprocessing.schema import absent, numeric_sources, other_names
from fedmocha.protocol.outline import DeviceScaling, Schema, Summary

_MOST_NAMED = 6
_WHY = {
    "counter": "as only counting",
    "clock": "as a clock",
    "identifiers": "as identifiers, free text or values that seldom recur",
}
_HINTS = {
    "leak": "the target can be read off {} alone, which may be a leak: if that is not known before "
    "the target is, leave it out with `ignore=`",
    "long": "the table looks long, with one reading a row and {} to say of what: it needs a column "
    "for each sensor and a row for each moment, as a pivot gives",
}


def kinds_note(schema: Schema) -> str:
    """How the columns are read."""
    if outlook := schema.outlook:
        known = f" The future of {listing(outlook.known)} is known." if outlook.known else ""
        return (
            f"It forecasts {quote(outlook.target)} for {count(outlook.steps, 'step')} of "
            f"{span_text(outlook.step)}, by the clock {quote(outlook.clock)}.{known}"
        )
    numbers = numeric_sources(schema)
    vectors = Counter(element[0] for element in map(element_of, numbers) if element)
    kinds = {
        "number": [quote(name) for name in numbers if not element_of(name)],
        "category": [quote(each.name) for each in schema.text],
        "time": [f"{quote(each.name)} ({describe_times(each)})" for each in schema.times],
        "text": [f"{quote(each.name)} ({len(each.buckets):,} hashes)" for each in schema.free_text],
        "vector": [f"{quote(name)} ({size:,})" for name, size in vectors.items()],
        "group": [quote(each.name) for each in schema.left_out if each.reason == "group"],
    }
    parts = []
    for kind, names in kinds.items():
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        if names:
            parts.append(f"{kind} {', '.join(names[:_MOST_NAMED])}{more}")
    cut = f" Windows of {schema.window} give {count(len(schema.means), 'feature')}."
    return f"Columns by kind: {'; '.join(parts)}.{cut if schema.window else ''}"


def fleet_notes(schema: Schema, partly_read: Sequence[str]) -> list[str]:
    notes = [
        f"Left out {why}: {listing(names)}. A `kind` in `columns=` overrules that."
        for reason, why in _WHY.items()
        if (names := [each.name for each in schema.left_out if each.reason == reason])
    ]
    if schema.window and schema.times and not schema.classes:
        notes.append(
            "A window has rows from both sides of its target. To learn the future from the past, "
            "give `forecast=` in place of `window=`."
        )
    if partly_read:
        notes.append(
            f"Values that only one device holds stay there, unused, in {listing(partly_read)}. "
            "Listing a column's `values` in `columns=` shares them."
        )
    if schema.target_sizes:
        notes.append(
            "The target's size differs by device, so each learns it in a scale of its own."
        )
    if schema.rare_labels:
        notes.append(
            f"Rows labelled {listing(schema.rare_labels)} are too few for a class, or look like "
            f"slips, and count as unlabelled: correct them or, {OVERRULE}."
        )
    if sets := label_sets(schema.classes):
        notes.append(
            f"Labels such as {listing(sets[:2])} look like sets of labels, and each is learned as "
            "a class of its own. To learn the labels apart, give each one a yes/no column, and "
            "train a model for each with `label=`, and the others in `ignore=`."
        )
    if schema.names or not len(schema.means):
        notes.append(kinds_note(schema))
    return notes


def wild_note(summary: Summary) -> str:
    places = [
        f"{count(each.cells, 'cell')} in {quote(each.name) if each.name else 'the target'}"
        for each in summary.wild[:_MOST_NAMED]
    ]
    if rest := summary.wild[_MOST_NAMED:]:
        places.append(f"{sum(each.cells for each in rest):,} in {count(len(rest), 'other column')}")
    return (
        f"wild, far from all the rest, and not learned from: {', '.join(places)} (a `range` in "
        "`columns=` overrules that)"
    )


def hint_notes(summary: Summary) -> list[str]:
    return [
        note.format(listing(names))
        for kind, note in _HINTS.items()
        if (names := [each.name for each in summary.hints if each.kind == kind])
    ]


def device_notes(schema: Schema, summary: Summary, scaling: DeviceScaling | None) -> list[str]:
    notes = []
    if missing := absent(schema, summary):
        notes.append(f"absent, so read as empty: {listing(missing)}")
    if summary.names != schema.names and summary.names:
        known = [*numeric_sources(schema), *other_names(schema)]
        known += (each.name for each in schema.left_out)
        if extra := without(numeric_sources(summary), known):
            notes.append(f"not among the fleet's columns, so unused: {listing(extra)}")
    if scaling:
        names = column_names(schema.names, len(schema.means))
        columns = [names[i] for i in scaling.columns if i not in schema.unshared]
        odd = [listing(columns)] if columns else []
        if scaling.target_far:
            odd.append("the target")
        if odd:
            where = " and ".join(odd)
            notes.append(f"far from the fleet, as if in other units, and rescaled: {where}")
    for value in dict.fromkeys(each.value for each in summary.sentinels):
        columns = [each.name for each in summary.sentinels if each.value == value]
        notes.append(f"{spell(value)} is read as empty in {listing(columns)}")
    if summary.wild:
        notes.append(wild_note(summary))
    if summary.hints:
        notes += hint_notes(summary)
    lone = [each.name for each in summary.left_out if each.reason == "nearly empty"]
    if lone and (lone := without(lone, [each.name for each in schema.left_out])):
        notes.append(f"too few filled cells to send, so read as empty: {listing(lone)}")
    unsent = [each.name for each in summary.left_out if each.reason == "identifiers"]
    if unsent := among(unsent, [each.name for each in schema.text]):
        notes.append(
            f"its values seldom recur, as identifiers would, so it learns nothing from "
            f"{listing(unsent)}: if they are kinds, give the `kind` category in `columns=`"
        )
    new = without(summary.classes, schema.classes + schema.rare_labels)
    if new and schema.classes and schema.positive is None:
        notes.append(f"not among the fleet's classes, so read as unlabelled: {listing(new)}")
    if summary.unlabelled_rows:
        notes.append(f"{count(summary.unlabelled_rows, 'row')} without a label passed over")
    return notes

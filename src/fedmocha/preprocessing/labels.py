"""What the fleet's labels come to: classes, without the rare ones, or a quantity."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, pairwise
from statistics import median

from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_CLASSES, MAX_NUMBERED_CLASSES
from fedmocha.core.words import in_order, is_number, key, listing, quote
from fedmocha.preprocessing.summary import rest_of
from fedmocha.protocol.outline import Schema, Summary

_CODINGS = [{"0", "1"}, {"-1", "1"}, {"1", "2"}]
_LEAST_COUNT_VALUES = 5
_FEWEST_ROWS = 3  # Of a class that can be learned and scored.
_MOST_LABELS_COMPARED = 200
OVERRULE = "if they are all classes, list them as the target's `values` in `columns=`"


def pool_labels(
    summaries: Mapping[str, Summary], target: str
) -> tuple[dict[str, int], tuple[str, ...]]:
    """Each class's rows, in order, and the rare labels. Neither for a quantity."""
    everyone = list(summaries.values())
    positive = everyone[0].positive
    if positive is None and (target == "numbers" or not all(each.classes for each in everyone)):
        return {}, ()
    totals = label_totals(everyone)
    labels = in_order(label for each in everyone for label in each.classes)
    counts, rare_labels = {label: totals[key(label)] for label in labels}, []
    if positive is not None:
        counts = _against_the_rest(counts, positive)
    elif not any(each.classes_declared for each in everyone):
        numeric = target == "auto" and all(each.target_mean is not None for each in everyone)
        if numeric and _is_quantity(counts):
            return {}, ()
        rare_labels = _rare_labels(counts)
        counts = {label: count for label, count in counts.items() if label not in rare_labels}
        _check_spellings({name: each.classes for name, each in summaries.items()}, list(counts))
    if len(counts) < 2:
        raise InputError(
            f"every training row has the label {quote(labels[0])}, so there is nothing to learn"
        )
    if len(counts) > MAX_CLASSES:
        raise InputError(f"there are {len(counts):,} classes, and the limit is {MAX_CLASSES:,}")
    return counts, tuple(rare_labels)


def label_totals(summaries: Iterable[Summary]) -> Counter[str]:
    """The fleet's rows by the key of their label."""
    totals: Counter[str] = Counter()
    for each in summaries:
        for label, count in zip(each.classes, each.class_counts, strict=True):
            totals[key(label)] += count
    return totals


def check_new_labels(schema: Schema, labels: Sequence[str]) -> None:
    """Beside some of the fleet's classes, a device may have others, which wait to be taken in."""
    if not (new := without(labels, schema.classes + schema.rare_labels)):
        return
    if not among(labels, schema.classes):
        raise InputError(
            f"it has the labels {listing(new)}, and the fleet's are {listing(schema.classes)}"
        )
    if all(map(is_number, [*labels, *schema.classes])):
        _check_spellings({"the fleet": schema.classes, "it": labels}, [*schema.classes, *new])


def _against_the_rest(counts: Mapping[str, int], positive: str) -> dict[str, int]:
    if not (found := among(list(counts), [positive])):
        known = without(list(counts), [rest_of(positive)])
        hint = f": the labels are {listing(known, 20)}" if known else ""
        raise InputError(f"no training row has the label {quote(positive)} of `positive=`{hint}")
    rows, hits = sum(counts.values()), counts[found[0]]
    return {rest_of(found[0]): rows - hits, found[0]: hits} if hits < rows else {}


def _is_quantity(counts: Mapping[str, int]) -> bool:
    """Of whole numbers: they are too many to be codes, or they fall away as a count's do."""
    rows, values = sum(counts.values()), [int(key(label)) for label in counts]
    if len(values) > max(2, min(MAX_NUMBERED_CLASSES, rows // 2)):
        return True
    span = range(values[0], values[-1] + 1)
    if len(values) < _LEAST_COUNT_VALUES or len(span) > 2 * len(values):
        return False
    by_value = dict(zip(values, counts.values(), strict=True))
    heights = [by_value.get(value, 0) for value in span]
    peak, even = max(heights), rows / len(heights)
    top, free = heights.index(peak), len(heights) - 1
    slopes = [*pairwise(heights[top:]), *pairwise(heights[top::-1])]
    dies_out = heights[-1] <= max(4, rows / 50) and 2 * heights[-2] <= peak
    bell = len(values) > _LEAST_COUNT_VALUES + 1 and 2 * max(heights[0], heights[-1]) <= peak
    return (
        # Uneven beyond chance, with one hump and no cliff beside it.
        sum((height - even) ** 2 for height in heights) / even > free + 3 * (2 * free) ** 0.5
        and all(after - before <= 2.5 * (after + before) ** 0.5 for before, after in slopes)
        and not any(2 * before >= peak > 12 * after + 12 for before, after in slopes)
        and (dies_out or bell)
    )


def _rare_labels(counts: Mapping[str, int]) -> list[str]:
    """Labels that are all but absent beside the usual class, or a rare slip from a common one."""
    common = [count for count in counts.values() if count >= _FEWEST_ROWS]
    if len(common) < 2:
        return []
    usual = median(common)
    compared = counts if len(counts) <= _MOST_LABELS_COMPARED else {}
    return [
        label
        for label, count in counts.items()
        if (count < _FEWEST_ROWS and 10 * count <= usual)
        or any(
            (10 * count <= rows and _bare(label) == _bare(other))
            or (20 * count <= rows and len(common) > 2 and _is_slip(label, other))
            for other, rows in compared.items()
        )
    ]


def _bare(label: str) -> str:
    """A word without the marks between its parts, which a number or a grade cannot spare."""
    return key(label) if is_number(label) else re.sub(r"(?<=\w)[ _-](?=\w)|[!?,;]$", "", key(label))


def _is_slip(label: str, other: str) -> bool:
    """One letter apart, or two swapped, within a word that is long enough to be no code."""
    one, two = key(label).split(), key(other).split()
    differing = [pair for pair in zip(one, two, strict=False) if pair[0] != pair[1]]
    if len(one) != len(two) or len(differing) != 1:
        return False
    short, long = sorted(differing[0], key=len)
    if len(long) < 4 or not (short + long).isalpha():
        return False
    at = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    swapped = long[:at] + long[at : at + 2][::-1] + long[at + 2 :]
    # Kinds are often told apart by a last letter: typeA and typeB.
    changed = at < len(long) - 1 and short[at + 1 :] == long[at + 1 :]
    return short[at:] == long[at + 1 :] or short == swapped or changed


def _check_spellings(sites: Mapping[str, Sequence[str]], classes: Sequence[str]) -> None:
    """Refuse sites that seem to mean the same classes by other labels. Devices may well lack
    classes, so it takes more than sets that differ."""
    if len(classes) < 3:
        return
    known = set(map(key, classes))
    users: dict[frozenset[str], list[str]] = defaultdict(list)
    for name, own in sites.items():
        users[frozenset(map(key, own)) & known].append(name)
    sets = [labels for labels in users if labels]
    if all(map(is_number, known)):
        pairs = {labels for labels in sets if len(labels) > 1}
        differ = len(pairs) > 1 and all(labels in _CODINGS for labels in pairs)
    else:
        differ = _separate_vocabularies(sets) or _twins_apart(sets, known)
    if differ:
        sets.sort(key=lambda labels: -len(users[labels]))
        uses = (
            f"{listing(among(classes, labels))} on {listing(users[labels], 5)}"
            for labels in sets[:6]
        )
        raise InputError(
            f"the sites seem to write their labels in different ways: {'; '.join(uses)}. Make "
            f"them agree or, {OVERRULE}"
        )


def _separate_vocabularies(sets: Sequence[frozenset[str]]) -> bool:
    """Whether the sites fall into camps with no word in common, each with classes to tell apart."""
    camps: list[frozenset[str]] = []
    for labels in sets:
        joined = labels.union(*(camp for camp in camps if camp & labels))
        camps = [camp for camp in camps if not camp & labels] + [joined]
    return sum(len(camp) > 1 for camp in camps) > 1


def _twins_apart(sets: Sequence[frozenset[str]], known: set[str]) -> bool:
    """Whether two labels look like one word, and no site uses both."""

    def alike(short: str, long: str) -> bool:
        ending = long.removeprefix(short)
        inflected = ending != long and ending.isalpha() and (len(ending) <= 4 or len(short) == 1)
        return inflected or _bare(short) == _bare(long) or _is_slip(short, long)

    return len(known) <= _MOST_LABELS_COMPARED and any(
        alike(*pair) and not any(labels.issuperset(pair) for labels in sets)
        for pair in combinations(sorted(known, key=len), 2)
    )

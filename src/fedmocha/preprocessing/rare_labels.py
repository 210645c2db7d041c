"""Labels that only a few of a device's rows have, which may be a remark or a person's salary.

A device seals them as it does text values. The coordinator reads those that another device has too.
The rest are no class, and their rows count as unlabelled.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedmocha.core.limits import MAX_NUMBERED_CLASSES
from fedmocha.core.words import is_number, key
from fedmocha.preprocessing.sealing import copies_of, seal, tag_of, unseal
from fedmocha.protocol.outline import Summary

_COLUMN = "\0target"
# Whole numbers are a quantity if more of the rows than this have one that nobody shares.
_MOST_UNREAD_SHARE = 0.2


def with_rare_labels_sealed(
    summary: Summary, device: str, salt: int, fewest: int, *, may_be_quantity: bool
) -> Summary:
    if not summary.classes or min(summary.class_counts) >= fewest:
        return summary
    counts = dict(zip(summary.classes, summary.class_counts, strict=True))
    rare = {label: count for label, count in counts.items() if count < fewest}
    if may_be_quantity and 2 * len(counts) > summary.rows and _are_large_numbers(list(rare)):
        # A sealed number is soon guessed, so these go as one label that cannot be.
        sealed = {seal("", _COLUMN, device, secrets.randbits(128)): sum(rare.values())}
    else:
        sealed = dict(sorted((seal(each, _COLUMN, device, salt), rare[each]) for each in rare))
    named = {label: count for label, count in counts.items() if label not in rare}
    return replace(
        summary,
        classes=tuple(named),
        class_counts=tuple(named.values()),
        sealed_labels=tuple(sealed),
        sealed_counts=tuple(sealed.values()),
    )


def _are_large_numbers(labels: Sequence[str]) -> bool:
    return all(map(is_number, labels)) and any(
        abs(float(label)) > MAX_NUMBERED_CLASSES for label in labels
    )


def with_labels_read(
    summaries: Mapping[str, Summary], salt: int, classes: Sequence[str] = ()
) -> dict[str, Summary]:
    """With those sealed labels among the `classes` that the fleet or a second device has too."""
    holders = copies_of({device: each.sealed_labels for device, each in summaries.items()})
    if not holders:
        return dict(summaries)
    labels = {*classes, *(label for each in summaries.values() for label in each.classes)}
    for copies in holders:
        if len(copies) > 1:
            labels.update(unseal(copies)[:1])
    # Once the fleet's values are settled, devices are given a salt of 0.
    by_tag = {
        tag_of(seal(each, _COLUMN, "", s)): each for each in sorted(labels) for s in (salt, 0)
    }
    return {device: _read(summary, by_tag) for device, summary in summaries.items()}


def _read(summary: Summary, by_tag: Mapping[bytes, str]) -> Summary:
    counts, unread = dict(zip(summary.classes, summary.class_counts, strict=True)), {}
    for sealed, count in zip(summary.sealed_labels, summary.sealed_counts, strict=True):
        if label := by_tag.get(tag_of(sealed)):
            counts[label] = counts.get(label, 0) + count
        else:
            unread[sealed] = count
    return replace(
        summary,
        classes=tuple(counts),
        class_counts=tuple(counts.values()),
        sealed_labels=tuple(unread),
        sealed_counts=tuple(unread.values()),
    )


def are_amounts(summaries: Sequence[Summary]) -> bool:
    """Whether whole numbers, some of which stay unread, are a quantity and no classes."""
    if any(each.target_mean is None for each in summaries):
        return False
    unread = [count for each in summaries for count in each.sealed_counts]
    distinct = len({key(label) for each in summaries for label in each.classes}) + len(unread)
    return bool(unread) and (
        sum(unread) > _MOST_UNREAD_SHARE * sum(each.rows for each in summaries)
        or distinct > MAX_NUMBERED_CLASSES
        or any(not (each.classes or each.sealed_labels) for each in summaries)
    )


def as_amounts(summary: Summary) -> Summary:
    return replace(summary, classes=(), class_counts=(), sealed_labels=(), sealed_counts=())


def has_no_class(summary: Summary) -> bool:
    return bool(summary.sealed_labels) and not summary.classes


NO_CLASS = (
    "each of its labels is on fewer than five of its rows and on no other device, so none is sent: "
    "if they are classes, list them as the target's `values` in `columns=`"
)

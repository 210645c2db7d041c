"""Stated limits. Each is far above real use, and input past one is refused at once."""

import re

from fedmocha.core.errors import InputError

FEWEST_ROWS = 5
"""Nothing that leaves a device is a sum over fewer of its rows."""

MAX_DEVICES = 1_000_000
MAX_FEATURES = 2_000_000
MAX_CLASSES = 1_000
MAX_NUMBERED_CLASSES = 20  # A target with more distinct whole numbers than this is a quantity.
MAX_LEVELS = 1_000  # Distinct values of one text column.
TEXT_BUCKETS = 2**20
MAX_VOCABULARY = 2**14  # The commonest buckets of a column of free text are kept.
MAX_COMPONENTS = 32_768
MAX_FOLDS = 20
MAX_NAME_LENGTH = 128  # Of a device, in characters.
MAX_TEXT_LENGTH = 1_000  # Of a column's name, a level or a class.
LEAST_EPSILON, MOST_EPSILON = 0.01, 100.0
MAX_MESSAGE_BYTES = 256 * 2**20
MAX_MAGNITUDE = 1e15  # Of a cell: squares and sums of squares must stay finite in float32.

# Python calls these unprintable, but they are part of words, and neither drive nor reorder.
_HARMLESS = re.compile(
    "[\u200c\u200d]"  # The half-space of Persian, and the joiner of emoji and Indic scripts.
    "|[\xa0\u2000-\u200a\u202f\u3000]"  # Spaces of other widths.
    "|\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f"  # The flag of Scotland, and its like.
    "|[\U0001f300-\U0001faff]"  # Emoji, some of which are newer than Python's tables.
)


def is_printable(text: str) -> bool:
    """It can neither drive a terminal, nor start a line, nor reorder the text around it."""
    return text.isprintable() or _HARMLESS.sub("", text).isprintable()


def check_device_name(name: str) -> None:
    """Refuse a name that is empty, too long, or could drive a terminal."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InputError(
            f"a device's name needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}"
        )
    if not is_printable(name):
        raise InputError(f"the device name {name!r} has a character that cannot be printed")

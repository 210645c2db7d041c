"""Stated limits. Each is far above real use, and input past one is refused at once."""

from fedmocha.core.errors import InputError

MAX_DEVICES = 1_000_000
MAX_FEATURES = 2_000_000
MAX_CLASSES = 1_000
MAX_LEVELS = 1_000  # Distinct values of one text column.
MAX_COMPONENTS = 32_768
MAX_FOLDS = 20
MAX_NAME_LENGTH = 128  # Of a device, in characters.
MAX_TEXT_LENGTH = 1_000  # Of a column's name, a level or a class.
MAX_MESSAGE_BYTES = 256 * 2**20
MAX_MAGNITUDE = 1e15  # Of a cell: squares and sums of squares must stay finite in float32.


def check_device_name(name: str) -> None:
    """Refuse a name that is empty, too long, or could drive a terminal."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InputError(
            f"a device's name needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}"
        )
    if not name.isprintable():
        raise InputError(f"the device name {name!r} has a character that cannot be printed")

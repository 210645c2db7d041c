"""Others' text, made safe for a terminal."""

from fedmocha.core.limits import is_printable


def printable(text: str) -> str:
    """Blank whatever could start a line or an escape sequence, or reorder the rest."""
    return text if is_printable(text) else "".join(c if is_printable(c) else " " for c in text)

"""Others' text, made safe for a terminal."""


def printable(text: str) -> str:
    """Blank whatever could start a line or an escape sequence."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)

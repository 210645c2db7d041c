"""A category's values, sent so that only those which two devices hold can be read.

Each value determines a key and a line through it. A device sends the value under that key, and its
own point of the line, so two devices' points give the key away and one alone says nothing. This is
STAR (Davidson and others, 2022) with a threshold of two and no randomness server, so whoever
guesses a value can confirm the guess.
"""

import hashlib
from collections.abc import Mapping, Sequence

from fedmocha.core.words import key

_PRIME = 2**127 - 1
_TAG, _NUMBER = 8, 16  # Bytes.
_PADDING = 32  # Lengths are rounded up to a multiple of this.
SHORTEST = _TAG + _NUMBER + _PADDING


def _digest(size: int, *parts: object) -> bytes:
    return hashlib.shake_256(ascii(parts).encode()).digest(size)


def _number(*parts: object) -> int:
    return int.from_bytes(_digest(_NUMBER, *parts)) % _PRIME


def _mask(data: bytes, secret: int, device: str) -> bytes:
    pad = int.from_bytes(_digest(len(data), "pad", secret, device))
    return (int.from_bytes(data) ^ pad).to_bytes(len(data))


def seal(value: str, column: str, device: str, salt: int) -> bytes:
    secret, slope = (_number(part, salt, key(column), key(value)) for part in ("key", "slope"))
    point = (secret + slope * _number("place", device)) % _PRIME
    text = value.encode(errors="replace")
    text += bytes(_PADDING - len(text) % _PADDING)
    return _digest(_TAG, "tag", secret) + point.to_bytes(_NUMBER) + _mask(text, secret, device)


def tag_of(sealed: bytes) -> bytes:
    """Equal wherever the value is."""
    return sealed[:_TAG]


def copies_of(sent: Mapping[str, Sequence[bytes]]) -> list[list[tuple[str, bytes]]]:
    """From each device's sealed values to each value's copies, with the devices that sent them."""
    by_tag: dict[bytes, list[tuple[str, bytes]]] = {}
    for device, values in sent.items():
        for sealed in values:
            by_tag.setdefault(tag_of(sealed), []).append((device, sealed))
    return list(by_tag.values())


def unseal(copies: Sequence[tuple[str, bytes]]) -> list[str]:
    """Each device's spelling of one value, from two devices or more. Nothing if one is false."""
    (x0, y0), (x1, y1) = (
        (_number("place", device), int.from_bytes(sealed[_TAG : _TAG + _NUMBER]))
        for device, sealed in copies[:2]
    )
    secret = (y0 * x1 - y1 * x0) * pow(x1 - x0, -1, _PRIME) % _PRIME
    if _digest(_TAG, "tag", secret) != tag_of(copies[0][1]):
        return []
    texts = (_mask(sealed[_TAG + _NUMBER :], secret, device) for device, sealed in copies)
    return [text.rstrip(b"\0").decode(errors="replace") for text in texts]

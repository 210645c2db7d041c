"""The one rule for when some of the devices may decide for the whole fleet."""


def has_quorum(taking_part: int, expected: int) -> bool:
    """Whether two thirds of the devices that could take part in a step have done so."""
    return 3 * taking_part >= 2 * expected

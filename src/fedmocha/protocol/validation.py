"""What a device reports of the folds that tuning holds out, whatever the method."""

from fedmocha.protocol.outline import Schema

OF_TRIAL = LOSS, ERROR, RARE_FOUND = range(3)
"""The fold's part of the device's mean loss; its mistakes, or its squared errors in the user's
units; and the rows of the rarer class that were found."""
OF_FOLD = ROWS, NAIVE_ERROR, RARE_ROWS = range(3, 6)
"""These do not depend on the model. The coordinator keeps them after the others."""


def rarer_class(schema: Schema) -> int | None:
    """Of two: the one whose rows are to be found. It is the last, unless that is much commoner."""
    if len(schema.classes) != 2:
        return None
    return int(schema.class_shares[0] >= 0.4)

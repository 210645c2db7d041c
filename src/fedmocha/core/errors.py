"""Errors whose message is written for the user, each with its exit status."""

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED_SHORT = 3


class FedmochaError(Exception):
    """Something that the command reports in one line, without a traceback."""

    exit_status = EXIT_FAILED


class InputError(FedmochaError, ValueError):
    """The user's options or files are at fault."""

    exit_status = EXIT_BAD_INPUT


class PeerError(FedmochaError):
    """The other end of a connection broke the protocol."""

"""Exceptions that the command line reports without a traceback."""

from collections.abc import Sequence


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names the cause."""


class StoppedError(Exception):
    """Training received a stop signal and saved a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def format_truncated_list(items: Sequence[object], limit: int = 8) -> str:
    """Returns the first `limit` of `items`, comma-separated, and the count of the others."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def is_out_of_memory(error: BaseException) -> bool:
    """Returns True for host or device OOM. XLA reports it only in the message of a RuntimeError."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

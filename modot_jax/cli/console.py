"""Sets up the standard streams and the log handler for a command."""

import codecs
import io
import logging
import sys

_ERROR_HANDLER = "modot_jax.transliterate"
_ASCII_EQUIVALENTS = {"≥": ">=", "±": "+/-", "²": "^2", "°": " degrees"}


class ConsoleHandler(logging.StreamHandler):
    """On a terminal, clears the progress bar before a message and redraws it afterwards."""

    def emit(self, record: logging.LogRecord) -> None:
        if self.stream is None or not self.stream.isatty():
            super().emit(record)
            return
        from tqdm import tqdm

        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)


def configure_streams() -> None:
    """Makes stdout and stderr replace the characters that their encoding lacks."""
    codecs.register_error(_ERROR_HANDLER, _transliterate_characters)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


def _transliterate_characters(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character = error.object[error.start]
    escaped = character.encode("ascii", "backslashreplace").decode()
    return _ASCII_EQUIVALENTS.get(character, escaped), error.start + 1

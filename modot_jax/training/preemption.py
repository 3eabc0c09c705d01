"""Handles SIGTERM and SIGINT, so that a preempted run saves a checkpoint before it exits."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

_log = logging.getLogger(__name__)


class PreemptionHandler:
    """Converts a signal into a flag that the training loop checks after each step."""

    def __init__(self) -> None:
        self.stop_signal: int | None = None  # Set once all processes agree to stop.
        self._last_signal: int | None = None

    def handle_signals(self) -> contextlib.AbstractContextManager[None]:
        """Installs the signal handlers until the context exits."""
        # With several processes, JAX handles SIGTERM and selects a common step to stop at.
        signal_numbers = [signal.SIGINT] + [signal.SIGTERM] * (jax.process_count() == 1)
        return _use_signal_handler(signal_numbers, self._record_signal)

    def poll_sync_point(self, step: int) -> None:
        """Checks if all processes stop at `step`. Every process must call it at every step."""
        if jax.process_count() > 1 and multihost_utils.reached_preemption_sync_point(step):
            self.stop_signal = signal.SIGTERM

    def should_stop(self) -> bool:
        """Returns whether the loop must save a checkpoint and exit."""
        return self.stop_signal is not None

    def _record_signal(self, signal_number: int, _: object) -> None:
        # Second SIGINT: exit without saving a checkpoint.
        if self._last_signal == signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        self._last_signal = signal_number
        _log.warning("\nSaving a checkpoint after this step. A second Ctrl-C exits without it.")
        if jax.process_count() > 1:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self.stop_signal = signal_number


def use_default_sigint_handler() -> contextlib.AbstractContextManager[None]:
    """Lets SIGINT end the process during a long native call, which delays Python's handlers."""
    return _use_signal_handler([signal.SIGINT], signal.SIG_DFL)


@contextlib.contextmanager
def _use_signal_handler(signal_numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    """Has no effect outside the main thread, where `signal.signal` raises."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {x: signal.signal(x, handler) for x in signal_numbers if is_main_thread}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)

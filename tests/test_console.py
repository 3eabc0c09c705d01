import io
import logging
import sys

from modot_jax.cli.console import ConsoleHandler
from modot_jax.io.progress import ProgressBar
from tests.factories import render_test_room, run_cli, save_array


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def log_during_progress(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    for _ in ProgressBar(range(1), "work"):
        ConsoleHandler().handle(logging.makeLogRecord({"msg": "message"}))
    return stream.getvalue()


def test_piped_progress_has_complete_lines(monkeypatch):
    output = log_during_progress(monkeypatch, io.StringIO())
    first, message, last, remainder = output.split("\n")
    assert "0/1" in first and message == "message" and "1/1" in last and not remainder
    assert "\r" not in output


def test_terminal_progress_is_cleared_before_a_message(monkeypatch):
    assert " \rmessage\n" in log_during_progress(monkeypatch, FakeTerminal())


def test_scores_are_printed_in_cp1252(tmp_path, monkeypatch):
    directory = save_array(tmp_path / "maps/a.png", render_test_room().boundary).parent
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert run_cli("score", "boundaries", "--predictions", directory, "--truth", directory) == 0
    assert b">= 0.7" in stdout.buffer.getvalue()

"""Checks the table of rows without running a benchmark."""

import inspect
import pkgutil

import pytest

from benchmarks import commands
from benchmarks.rows import DEVICE_ROW, PARITY_SELECTIONS, list_rows
from benchmarks.runner import REPOSITORY, Row

for_each_platform = pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])


@for_each_platform
def test_row_arguments_match_function_signature(platform):
    for row in [DEVICE_ROW, *list_rows(platform)]:
        function = pkgutil.resolve_name(f"benchmarks.{row.function_path}")
        inspect.signature(function).bind(*row.arguments)


@for_each_platform
def test_row_names_are_unique_and_match_function_names(platform):
    rows = list_rows(platform)
    assert len({row.name for row in rows}) == len(rows) > 0
    for row in rows:
        assert row.function_path.endswith(f".measure_{row.name.split()[0]}")


def test_row_name_includes_arguments():
    row = Row("network.measure_inference", ("large", "float32", (480, 640)))
    assert row.name == "inference large float32 480x640"


@pytest.mark.parametrize("selection", PARITY_SELECTIONS)
def test_parity_selection_file_exists(selection):
    assert (REPOSITORY / PARITY_SELECTIONS[selection][0]).is_file()


@pytest.mark.parametrize(
    "message",
    [
        f"{commands.COMPILED_MARKER} %.1f s",
        f"%d{commands.FINISHED_MARKER}%.2f s",
        f'{commands.VALIDATED_MARKER}"',
    ],
)
def test_log_marker_occurs_in_training_code(message):
    paths = (REPOSITORY / "modot_jax/training").glob("*.py")
    assert any(message in path.read_text(encoding="utf-8") for path in paths)

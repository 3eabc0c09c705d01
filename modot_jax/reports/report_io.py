"""Writes and reads a report directory: an HTML page, tables, and the results as JSON."""

import base64
import io
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np

from modot_jax.errors import InputError
from modot_jax.io import serialization
from modot_jax.io.safe_write import check_replaceable, write_text
from modot_jax.reports import tables
from modot_jax.reports.result import (
    EvaluationResult,
    deserialize_result,
    list_comparison_warnings,
    serialize_result,
)

FORMAT_VERSION = 1
PAGE_FILE = "report.html"
_RESULTS_FILE = "results.json"


def _format_html_page(results: Sequence[EvaluationResult]) -> str:
    """Returns a self-contained page, without scripts or external resources."""
    rows = tables.list_table_rows(results)
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        results=results,
        rows=rows,
        metrics=list(dict.fromkeys(name for row in rows for name in row.metrics)),
        warnings=list_comparison_warnings(results),
        curves=_plot_precision_recall(rows),
    )


def _plot_precision_recall(rows: Sequence[tables.TableRow]) -> str | None:
    """Returns a base64-encoded SVG, or None if no row has a precision-recall curve."""
    curves = [(row, row.scores.curve) for row in rows if row.scores and row.scores.curve]
    if not curves:
        return None
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 5.5), layout="constrained")
    axes = figure.subplots()
    grid = np.linspace(0.01, 1, 100)
    f_scores = 2 * grid * grid[:, None] / (grid + grid[:, None])
    axes.contour(grid, grid, f_scores, np.arange(1, 10) / 10, colors="0.85", linewidths=0.7)
    lines, labels = [], []
    for row, curve in curves:
        precision, recall = np.array(curve)
        lines += axes.plot(recall[precision > 0], precision[precision > 0], ".-", markersize=3)
        labels.append(f"ODS {row.metrics['ods']:.3f}  {row.label[-48:]}")
    for text in axes.legend(lines, labels, loc="lower left", fontsize=8).get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="recall", ylabel="precision", aspect="equal")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _format_results_json(results: Sequence[EvaluationResult]) -> str:
    stored = [serialize_result(result) for result in results]
    return json.dumps({"format_version": FORMAT_VERSION, "results": stored})


_FORMATTERS = {
    PAGE_FILE: _format_html_page,
    "per_image.csv": tables.format_per_image_csv,
    "table.md": tables.format_markdown_table,
    "table.tex": tables.format_latex_table,
    _RESULTS_FILE: _format_results_json,
}
REPORT_FILES = tuple(_FORMATTERS)


def list_report_files(directory: Path) -> list[Path]:
    """Returns the paths that `write_report` writes."""
    return [directory / name for name in REPORT_FILES]


def write_report(results: Sequence[EvaluationResult], directory: Path) -> None:
    """Writes `REPORT_FILES`. Raises `InputError` first if that would replace a user's file."""
    check_replaceable(list_report_files(directory))
    for name, format_file in _FORMATTERS.items():
        write_text(directory / name, format_file(results))


def find_results_file(path: Path) -> Path:
    """Returns the results.json of a report directory or a work directory, or `path` if a file.

    Raises `InputError` if both `path` and its report/ subdirectory have one.
    """
    if path.is_file():
        return path
    direct, nested = path / _RESULTS_FILE, path / "report" / _RESULTS_FILE
    if direct.exists() and nested.exists():
        raise InputError(f"{path} has two reports. Pass either {direct} or {nested}.")
    return nested if nested.parent.is_dir() and not direct.exists() else direct


def read_report(path: Path) -> list[EvaluationResult]:
    """Reads the file that `find_results_file` selects. Raises `InputError` if it is invalid."""
    path = find_results_file(path)
    stored = serialization.read_json(path)
    serialization.pop_format_version(stored, FORMAT_VERSION, path.parent)
    advice = "Write it again with the --report option of `modot evaluate` or `modot score`."
    if not stored.get("results"):
        raise InputError(f"{path} has no results. {advice}")
    try:
        return [deserialize_result(result) for result in stored["results"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not from a report: {error!r}. {advice}") from error

"""Formats results as plain text, Markdown, LaTeX and CSV."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from modot_jax.metrics.depth import Metrics
from modot_jax.reports.result import (
    SAVED_PREDICTIONS,
    EvaluationResult,
    Scores,
    list_comparison_warnings,
)

MAIN_METRICS = (
    "abs_rel", "rmse", "rmse_model_units", "delta1", "delta1_error", "ordinal_error", "boundary_f1",
    "floating_share", "dbe_accuracy", "dbe_completeness",
    "precision", "recall", "f_score", "ods", "ois", "ap",
)  # fmt: skip
_LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class TableRow(NamedTuple):
    """A stage, a baseline, a directory of predictions, or a published result."""

    label: str
    metrics: Metrics
    scores: Scores | None  # None for a published result.


def list_table_rows(results: Sequence[EvaluationResult]) -> list[TableRow]:
    """Returns the rows of all `results`. Results with equal names get a numeric suffix."""
    rows = []
    for number, result in enumerate(results, 1):
        is_unique = sum(other.name == result.name for other in results) == 1
        name = result.name if is_unique else f"{result.name} ({number})"
        for row_name, scores in result.rows.items():
            if row_name == SAVED_PREDICTIONS:
                label = name
            else:
                label = f"{name}: {row_name}" if len(results) > 1 else row_name
            rows.append(TableRow(label, scores.metrics, scores))
            if published := result.published_metrics.get(row_name):
                rows.append(TableRow(f"the paper's {row_name}, large", published, None))
    return rows


def format_text_table(result: EvaluationResult) -> str:
    """Returns the protocol description and the table of `MAIN_METRICS`, for a terminal."""
    caption = textwrap.fill(" ".join([result.format_heading(), *result.protocol_description]), 100)
    return "\n".join([caption, format_text_cells(_format_metric_cells([result]))])


def format_markdown_table(results: Sequence[EvaluationResult]) -> str:
    """Returns the table of `MAIN_METRICS`, the comparison warnings and the captions."""
    captions = [f"\n{_escape_markdown(_format_caption(result))}\n" for result in results]
    warnings = [f"\n**Warning:** {_escape_markdown(text)}\n" for text in _list_warnings(results)]
    return "".join([format_markdown_cells(_format_metric_cells(results)), *warnings, *captions])


def format_text_cells(cells: list[list[str]]) -> str:
    """Aligns `cells` in columns. The first row is the header."""
    return _tabulate_cells(cells, "plain")


def format_markdown_cells(cells: list[list[str]]) -> str:
    """Returns a Markdown table with all markup in `cells` escaped. The first row is the header."""
    return (
        _tabulate_cells([[_escape_markdown(cell) for cell in row] for row in cells], "pipe") + "\n"
    )


def _tabulate_cells(cells: list[list[str]], table_format: str) -> str:
    header, *body = cells
    alignments = ["left", *["right"] * (len(header) - 1)]
    # With number parsing, tabulate would reformat a name such as "1e3", and drop trailing zeros.
    return tabulate(body, header, table_format, disable_numparse=True, colalign=alignments)


def format_latex_table(results: Sequence[EvaluationResult]) -> str:
    """Returns the table of `MAIN_METRICS`. It requires the booktabs package."""
    cells = _format_metric_cells(results)
    # The empty group stops the previous line's \\ from parsing a leading [ or * as its argument.
    header, *body = (
        "{}" + " & ".join(cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in row) + r" \\"
        for row in cells
    )
    lines = [
        *(f"% Warning: {text}" for text in _list_warnings(results)),
        *(f"% {_format_caption(result)}" for result in results),
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
    ]
    return "".join(f"{line}\n" for line in lines)


def format_per_image_csv(results: Sequence[EvaluationResult]) -> str:
    """Returns all metrics, with one line for each image of each table row."""
    rows = [
        {"run": _escape_csv_formula(row.label), "image": _escape_csv_formula(name), **metrics}
        for row in list_table_rows(results)
        for name, metrics in (row.scores.per_image if row.scores else ())
    ]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", text)


def _escape_csv_formula(cell: str) -> str:
    """Prevents spreadsheet programs from evaluating `cell` as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _list_warnings(results: Sequence[EvaluationResult]) -> list[str]:
    return [_collapse_whitespace(text) for text in list_comparison_warnings(results)]


def _format_caption(result: EvaluationResult) -> str:
    return _collapse_whitespace(
        " ".join([f"{result.name}.", result.format_heading(), *result.protocol_description])
    )


def _format_metric_cells(results: Sequence[EvaluationResult]) -> list[list[str]]:
    rows = list_table_rows(results)
    names = [name for name in MAIN_METRICS if any(name in row.metrics for row in rows)]
    return [["", *names]] + [
        [
            _collapse_whitespace(label),
            *(f"{metrics[name]:.4f}" if name in metrics else "-" for name in names),
        ]
        for label, metrics, _ in rows
    ]

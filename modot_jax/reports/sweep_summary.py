"""Summarizes a sweep: the mean and standard deviation of each variant's metrics over seeds."""

import itertools
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from modot_jax.io.serialization import get_stored_values
from modot_jax.reports.result import format_differences, list_data_differences
from modot_jax.reports.tables import MAIN_METRICS

_STAGES = ("stage1", "refiner")
# Stored key to field, for the rows of sweep.json.
_SUMMARY_KEYS = {
    "variant": "variant",
    "stage": "stage",
    "seeds": "seeds",
    "alignment": "alignment",
    "mean": "mean",
    "deviation": "std",
}


class MetricSummary(NamedTuple):
    """The metrics of one stage of one variant, aggregated over `seeds`."""

    variant: str
    stage: str
    seeds: list[int]
    alignment: str  # The depth alignment, which depends on the unit of the variant's model.
    mean: dict[str, float]
    std: dict[str, float]  # The sample standard deviation. Empty for one seed.


def serialize_summary(summary: MetricSummary) -> dict[str, Any]:
    """Returns an entry of the "rows" of sweep.json."""
    return get_stored_values(summary, _SUMMARY_KEYS)


def summarize_sweep(metrics: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> list[MetricSummary]:
    """Aggregates the contents of each run's metrics.json, given by variant and then by seed."""
    rows = []
    for variant, by_seed in metrics.items():
        for stage in _STAGES:
            runs = {seed: run[stage] for seed, run in by_seed.items() if stage in run}
            if not runs:
                continue
            common_names = sorted(set.intersection(*map(set, runs.values())))
            values = {name: [run[name] for run in runs.values()] for name in common_names}
            means = {name: statistics.fmean(x) for name, x in values.items()}
            stds = {name: statistics.stdev(x) for name, x in values.items() if len(x) > 1}
            alignment = by_seed[min(runs)]["protocol"]["alignment"]
            rows.append(MetricSummary(variant, stage, list(runs), alignment, means, stds))
    return rows


def list_sweep_warnings(metrics: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> list[str]:
    """Returns a warning if the runs were scored on different data."""
    digests = [x.get("data_digests", {}) for by_seed in metrics.values() for x in by_seed.values()]
    pairs = itertools.combinations(digests, 2)
    return format_differences(name for pair in pairs for name in list_data_differences(*pair))


def format_summary_cells(rows: list[MetricSummary]) -> list[list[str]]:
    """Returns the header and the rows of the table, for `tables.format_text_cells`."""

    def format_cell(row: MetricSummary, name: str) -> str:
        suffix = f" ± {row.std[name]:.4f}" if name in row.std else ""
        return f"{row.mean[name]:.4f}{suffix}" if name in row.mean else "-"

    names = [name for name in MAIN_METRICS if any(name in row.mean for row in rows)]
    return [["", "seeds", "alignment", *names]] + [
        [
            f"{row.variant}: {row.stage}",
            str(len(row.seeds)),
            row.alignment,
            *(format_cell(row, name) for name in names),
        ]
        for row in rows
    ]

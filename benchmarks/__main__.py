"""Runs each benchmark row in a separate process, with an empty compilation cache."""

import argparse
import re
import sys
import tempfile
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.rows import DEVICE_ROW, list_rows
from benchmarks.runner import LOCK_VARIABLE, Result, run_row
from modot_jax.io.safe_write import write_json

_MAX_GPU_MEMORY_BYTES = 18e9  # JAX's default allocation on a 24 GB GPU.
_DEFAULT_MEMORY_FRACTION = 0.75


def main() -> int:
    """Prints each result and updates the JSON file. Returns 1 if any row fails, else 0."""
    options = _create_parser().parse_args()
    device = run_row(DEVICE_ROW, {})
    print(device, flush=True)
    if "error" in device:
        return 1
    environment = {}
    if device["platform"] == "gpu":
        fraction = _DEFAULT_MEMORY_FRACTION * min(_MAX_GPU_MEMORY_BYTES / device["bytes_limit"], 1)
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.4f}"
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    results: dict[str, Result] = {}
    rows = [row for row in list_rows(device["platform"]) if re.search(options.only, row.name)]
    with tempfile.TemporaryDirectory() as directory, ThreadPool(options.jobs) as pool:
        environment[LOCK_VARIABLE] = f"{directory}/lock"
        completed = pool.imap_unordered(lambda row: (row.name, run_row(row, environment)), rows)
        for name, result in completed:
            results[name] = result
            print(f"{name:44} {_format_result(result)}", flush=True)
            write_json(options.json, {"device": device, "jobs": options.jobs, "rows": results})
    return int(any("error" in result for result in results.values()))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run only the rows whose names match"
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("runs/benchmarks.json"),
        metavar="FILE",
        help="output file (default: %(default)s)",
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="number of rows that compile concurrently (default: 1)"
    )
    return parser


def _format_result(result: Result) -> str:
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key}: {value}"
        for key, value in result.items()
    )


if __name__ == "__main__":
    sys.exit(main())

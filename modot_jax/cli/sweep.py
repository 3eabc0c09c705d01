"""The `modot sweep` command. It imports JAX only once it runs."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from modot_jax.cli.arguments import Commands, add_command, add_config_arguments, parse_path
from modot_jax.cli.train import MEMORY_ADVICE
from modot_jax.errors import InputError

_CAPTION = "Means over the seeds ± their standard deviation."


def add_commands(commands: Commands) -> None:
    """Adds `sweep` to the subcommands."""
    parser = add_command(commands, "sweep", _run_sweep)
    parser.add_argument("sweep", type=parse_path, help="a built-in sweep's name, or a TOML file")
    add_config_arguments(parser, "")
    parser.add_argument(
        "--seeds", type=_parse_seeds, default=[0, 1, 2], metavar="N,N", help="default: 0,1,2"
    )
    parser.add_argument("--only", metavar="NAME,NAME", help="train only these variants")
    parser.add_argument(
        "--workdir", type=parse_path, help="default: runs/<sweep>, or runs/<sweep>_<config>"
    )
    parser.set_defaults(memory_advice=MEMORY_ADVICE)


def _parse_seeds(text: str) -> list[int]:
    if min(seeds := [int(part) for part in text.split(",")]) < 0:
        raise ArgumentTypeError(f"each seed must be 0 or more, not {min(seeds)}")
    return seeds


def _run_sweep(options: Namespace) -> None:
    """train or resume named variants over several seeds, and tabulate them"""
    from modot_jax.config.sweeps import read_sweep

    variants = read_sweep(options.sweep).load_configs(options.config, options.overrides)
    selected_names = options.only.split(",") if options.only else list(variants)
    if unknown := [name for name in selected_names if name not in variants]:
        raise InputError(
            f"--only: the sweep has no variant {unknown[0]}. Choose from {', '.join(variants)}."
        )

    from modot_jax.io.safe_write import write_json, write_text
    from modot_jax.reports.sweep_summary import (
        format_summary_cells,
        list_sweep_warnings,
        serialize_summary,
        summarize_sweep,
    )
    from modot_jax.reports.tables import format_markdown_cells, format_text_cells
    from modot_jax.training import sweep

    workdir = options.workdir or Path(
        "runs", "_".join(x.stem for x in (options.sweep, options.config) if x)
    )
    runs = sweep.create_run_configs(variants, options.seeds)
    sweep.check_summary_files(workdir)
    failures = sweep.train_unfinished_runs(runs, workdir, selected_names)
    metrics = sweep.read_finished_metrics(runs, workdir)
    if rows := summarize_sweep(metrics):
        cells, warnings = format_summary_cells(rows), list_sweep_warnings(metrics)
        caption = " ".join([_CAPTION, *warnings])
        write_text(workdir / sweep.TABLE_FILE, f"{format_markdown_cells(cells)}\n{caption}\n")
        summary = {"rows": [serialize_summary(row) for row in rows], "warnings": warnings}
        write_json(workdir / sweep.SUMMARY_FILE, summary)
        print(
            format_text_cells(cells),
            caption,
            f"Wrote sweep.md and sweep.json to {workdir}.",
            sep="\n",
        )
    if failures:
        raise InputError("\n  ".join([f"{len(failures)} of the runs failed:", *failures]))

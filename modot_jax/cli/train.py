"""The `modot train` command. It imports JAX only once it runs."""

import logging
from argparse import Namespace
from pathlib import Path

from modot_jax.cli.arguments import (
    Commands,
    add_command,
    add_config_arguments,
    load_config_from_arguments,
    parse_path,
    parse_positive_int,
)

MEMORY_ADVICE = (
    "Use gradient accumulation (such as --config.stage2.microbatches=2), lower the stage's "
    "batch_size or crop, choose a smaller model.size, or set precision=bfloat16. On several "
    "devices, set shard_state=true. For evaluation, pass --config.evaluation.precision=bfloat16."
)


def add_commands(commands: Commands) -> None:
    """Adds `train` to the subcommands."""
    parser = add_command(commands, "train", _run_train)
    add_config_arguments(parser, "", required=True)
    parser.add_argument("--workdir", type=parse_path, help="default: runs/<config name>")
    group = parser.add_argument_group("distributed training")
    group.add_argument(
        "--distributed", action="store_true", help="detect the processes from Slurm or a TPU pod"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument(
        "--process-count", type=parse_positive_int, metavar="N", help="the number of processes"
    )
    group.add_argument("--process-id", type=int, metavar="I", help="this process's index, from 0")
    parser.set_defaults(memory_advice=MEMORY_ADVICE)


def _run_train(options: Namespace) -> None:
    """train or resume both stages, then evaluate them"""
    config = load_config_from_arguments(options)
    workdir = options.workdir or Path("runs", options.config.stem)
    from modot_jax.reports.tables import format_text_table
    from modot_jax.training import sharding, train

    cluster_arguments = options.coordinator, options.process_count, options.process_id
    if options.distributed or any(value is not None for value in cluster_arguments):
        sharding.initialize_distributed(*cluster_arguments)
        options.has_peers = True
        if not sharding.is_primary_process():
            logging.getLogger("modot_jax").setLevel(logging.ERROR)
    if result := train.train(config, workdir):
        print(format_text_table(result))
        print(f"Wrote model/, metrics.json, samples.png and report/ to {workdir}.")

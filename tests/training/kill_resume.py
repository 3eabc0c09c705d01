"""Kills small runs at random times, and checks that each resumes to a bit-identical result.

python -m tests.training.kill_resume [--kills 50] [--seed 0]
"""

import argparse
import collections
import random
import tempfile
import time
from pathlib import Path

from tests.training.processes import ROOMS_OVERRIDES, launch_training, wait_for_success, wait_until

OVERRIDES = ROOMS_OVERRIDES | {
    "stage1.steps": 12,
    "stage2.steps": 6,
    "data.val_count": 1,
    "validate_every": 6,
}
# The glob in the work directory that marks a phase's start, and the maximum delay in seconds.
PHASES = {
    "startup": (".", 8),
    "stage1 training": ("logs/stage1/events*", 2),
    "stage1 saving": ("checkpoints/stage1/*tmp*", 0.3),
    "between stages": ("checkpoints/stage1/12", 1.5),
    "stage2 training": ("logs/stage2*/events*", 1),
    "stage2 saving": ("checkpoints/stage2*/*tmp*", 0.1),
    "evaluation": ("checkpoints/stage2*/6", 1),
}


def run_kill_resume_test(directory, kill_count, seed, phases=tuple(PHASES)):
    """Returns the number of runs, and the number of kills by phase."""
    generator, kills_by_phase, run_count = random.Random(seed), collections.Counter(), 0
    with launch_training(directory / "uninterrupted", OVERRIDES) as process:
        wait_for_success(process)
    expected = read_outputs(directory / "uninterrupted")
    assert Path("model/model.json") in expected
    while kills_by_phase.total() < kill_count:
        run_count += 1
        workdir = directory / f"run{run_count}"
        selected = phases if kill_count <= len(phases) else generator.choices(phases, k=10)
        for phase in sorted(selected, key=phases.index)[: kill_count - kills_by_phase.total()]:
            kills_by_phase[phase] += launch_and_kill(workdir, *PHASES[phase], generator)
        with launch_training(workdir, OVERRIDES) as process:
            wait_for_success(process)
        assert read_outputs(workdir) == expected, f"{workdir} differs from the uninterrupted run"
    return run_count, kills_by_phase


def launch_and_kill(workdir, pattern, max_delay_seconds, generator):
    """Returns whether the process was still running when it was killed."""

    def find_matches():
        try:
            paths = [] if pattern == "." else workdir.glob(pattern)
            return {(path, path.stat().st_ino) for path in paths}
        except FileNotFoundError:  # Orbax renamed it between `glob` and `stat`.
            return set()

    # A complete checkpoint may predate this launch, but event files and partial saves must not.
    stale_matches = find_matches() if pattern.endswith("*") else set()
    with launch_training(workdir, OVERRIDES) as process:
        wait_until(lambda: pattern == "." or find_matches() - stale_matches, process)
        time.sleep(generator.uniform(0, max_delay_seconds))
        assert process.poll() in (None, 0), process.log_path.read_text()
        return process.poll() is None


def read_outputs(workdir):
    paths = [*workdir.glob("model/*"), *workdir.glob("best/*/*"), workdir / "metrics.json"]
    return {path.relative_to(workdir): path.read_bytes() for path in paths}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run_count, kills = run_kill_resume_test(Path(directory), options.kills, options.seed)
    print(f"All {run_count} runs were bit-identical after {kills.total()} kills: {dict(kills)}")

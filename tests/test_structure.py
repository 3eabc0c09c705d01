"""The import cost of the command line. `lint-imports` checks the import layers."""

import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "command",
    [[], ["train"], ["evaluate"], ["predict"], ["convert"], ["score", "depth"], ["data", "label"]],
)
def test_help_skips_slow_imports(command):
    script = f"from modot_jax.cli import main; main({[*command, '--help']})"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )
    assert result.returncode == 0 and "usage: modot" in result.stdout
    assert not re.search(r"\| +(jax|flax|grain|orbax|PIL|ml_collections)\b", result.stderr)

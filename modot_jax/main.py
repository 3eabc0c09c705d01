"""`python -m modot_jax.main`, the same as `modot train`."""

import sys

from modot_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))

"""`python -m modot_jax`, the same as `modot`."""

import sys

from modot_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main())

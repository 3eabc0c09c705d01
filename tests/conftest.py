"""The environment and fixtures that all tests share."""

import os
from pathlib import Path

import numpy as np
import pytest

from modot_jax.geometry import DepthFormat
from modot_jax.weights.model_io import write_model
from tests import factories


def pytest_configure(config):
    """Sets the environment before JAX starts, for this process and its subprocesses."""
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "xdg")
    # LLVM's optimization dominates compilation time. `make test-all` overrides this.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def ray_model(tmp_path_factory):
    """The directory of a random two-stage model with OB-Hypersim's depth format."""
    directory = tmp_path_factory.mktemp("ray_model")
    write_model(factories.create_random_model(DepthFormat(3.05, "ray", 0.06, 4.0)), directory)
    return directory


@pytest.fixture
def real_data():
    """The directory $MODOT_REAL_DATA. Skips the test if the variable is unset."""
    if "MODOT_REAL_DATA" not in os.environ:
        pytest.skip("MODOT_REAL_DATA is unset. Set it to the directory of the real datasets.")
    return Path(os.environ["MODOT_REAL_DATA"])

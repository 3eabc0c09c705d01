"""The implementations of the operations, as test parameters."""

import pytest

from modot_jax.ops.backend import Backend

BACKENDS = {
    "reference": Backend("reference"),
    "cpu": Backend("cpu", has_bfloat16_matmul=True),
    "gpu": Backend("gpu", attention="xla"),
    "cudnn": Backend("gpu", attention="cudnn"),
    "multi_gpu": Backend("gpu", has_multiple_devices=True),
}
# The condition initializes JAX, so it is a string: pytest evaluates it lazily in the test module.
requires_gpu = pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="cuDNN needs a GPU")


def get_backend_params(*arguments, default=("cpu",), integration=(), slow=("gpu", "reference")):
    """Returns (*arguments, backend name) cases, marked by the first group that lists the backend.

    `make test` runs `default`, `make test-all` adds `integration`, and `make faults` runs `slow`.
    """
    marks = {}
    for names, group_marks in [
        (default, []),
        (integration, [pytest.mark.integration]),
        (slow, [pytest.mark.slow]),
    ]:
        for name in names:
            marks.setdefault(name, [*group_marks, requires_gpu] if name == "cudnn" else group_marks)
    return [pytest.param(*arguments, name, marks=marks[name]) for name in marks]

"""The reader of the `torch.save` format."""

import collections
import contextlib
import zipfile

import numpy as np
import pytest

from modot_jax.errors import InputError
from modot_jax.weights.torch_format import read_pth
from tests.factories import TensorView, write_pth

VALUES = np.arange(12, dtype=np.float32)


def test_read_pth_selects_model_entry(tmp_path):
    model = collections.OrderedDict(
        contiguous=VALUES.reshape(3, 4), view=TensorView(VALUES, 1, (2, 3), (1, 4))
    )
    model._metadata = {"": {"version": 1}}
    contents = {"model": model, "optimizer": {"state": {0: {"exp_avg": VALUES}}}, "global_step": 3}
    tensors = read_pth(write_pth(tmp_path / "a.pth", contents))
    assert tensors.keys() == {"contiguous", "view"}
    np.testing.assert_array_equal(tensors["contiguous"], VALUES.reshape(3, 4))
    np.testing.assert_array_equal(tensors["view"], [[1, 5, 9], [2, 6, 10]])


def test_unknown_global_is_rejected_without_execution(tmp_path):
    class FileOpener:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    path = write_pth(tmp_path / "a.pth", {"model": {"a": VALUES}, "optimizer": FileOpener()})
    with pytest.raises(InputError, match=r"references _?io\.open"):
        read_pth(path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    "layout", [(0, (13,), (1,)), (12, (1,), (1,)), (-1, (2,), (1,)), (3, (2,), (-1,)),
               (0, (2, 2), (11, 1)), (0, (2**40,), (2**40,)), (0, (2**62 + 1,), (4,))]
)  # fmt: skip
def test_out_of_bounds_view_is_rejected(tmp_path, layout):
    with pytest.raises(InputError):
        read_pth(write_pth(tmp_path / "a.pth", {"a": TensorView(VALUES, *layout)}))


def test_truncated_file_is_rejected(tmp_path):
    path = write_pth(tmp_path / "a.pth", {"a": VALUES})
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="not a complete PyTorch zip"):
        read_pth(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fuzzed_pickle_loads_or_raises_input_error(tmp_path, generator):
    path = write_pth(tmp_path / "a.pth", {"model": {"a": VALUES, "b": VALUES.reshape(2, 6)}})
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    success_count = 0
    for _ in range(1500):
        corrupted = np.frombuffer(entries["archive/data.pkl"], np.uint8).copy()
        indices = generator.integers(len(corrupted), size=generator.integers(1, 4))
        corrupted[indices] = generator.integers(256, size=len(indices))
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (entries | {"archive/data.pkl": corrupted.tobytes()}).items():
                archive.writestr(name, data)
        with contextlib.suppress(InputError):
            assert all(np.isin(tensor, VALUES).all() for tensor in read_pth(path).values())
            success_count += 1
    assert 0 < success_count < 750

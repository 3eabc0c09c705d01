"""Tests the split lists and download hints of the published datasets."""

import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split, open_split_unchecked
from modot_jax.errors import InputError
from tests.data.helpers import create_listed_config, open_layout


def test_errors_include_download_hint(tmp_path):
    with pytest.raises(
        InputError, match=r"data_splits directory of https://github.com/xul-ops/MoDOT"
    ):
        open_split(DataConfig(layout="nyud", train_list=str(tmp_path / "absent.txt")), "train")
    with pytest.raises(InputError, match=r"(?s)6 errors.*00002.*xul-ops/IOBE"):
        open_split(create_listed_config(tmp_path, "ob_future", "00001\n00002"), "train")
    with pytest.raises(InputError, match=r"does not match data\.layout"):
        open_split(create_listed_config(tmp_path, "ob_hypersim", "00001"), "train")


@pytest.mark.parametrize(
    "layout",
    ["nyud_mat", "nyud_tfds", "ibims1", "diode", "ob_diode", "make3d", "hypersim", "packed"],
)
def test_empty_root_error_includes_download_hint(tmp_path, layout):
    with pytest.raises(InputError, match=r"https?://|`tfds build|`modot data pack"):
        open_layout(tmp_path, layout)


@pytest.mark.parametrize(
    ("layout", "name", "count"),
    [
        ("ob_hypersim", "hypersim_filtered_train", 27_536),
        ("ob_hypersim", "hypersim_filtered_test", 3_311),
        ("ob_future", "19186_occ_9p", 17_267),
        ("ob_future", "19186_occ_1p", 1_865),
        ("nyud", "train_list", 795),
        ("nyud", "val_list", 654),
        ("ob_diode", "diode_val50", 50),
        ("ob_entityseg", "entityseg_val70", 70),
    ],
)
def test_authors_lists_have_expected_counts(real_data, tmp_path, layout, name, count):
    list_path = str(real_data / f"splits/{name}.txt")
    config = DataConfig(layout=layout, root=str(tmp_path), test_list=list_path)
    assert len({ref.name for ref in open_split_unchecked(config, "test").refs}) == count

"""One `DatasetSpec` for each value of `data.layout`, and the validation of custom datasets."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

import cloudpickle
import numpy as np

from modot_jax import registry
from modot_jax.config.schema import DataConfig, DatasetMetadata
from modot_jax.data.dataset import Dataset, NoSuchSplitError, Sample, SampleRef
from modot_jax.data.datasets import (
    folder,
    hypersim,
    ibims,
    iobe,
    laser_scans,
    nyud,
    packed,
    rooms,
    stereo_video,
)
from modot_jax.data.sample_files import find_exif_camera
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat, DepthKind, DepthScale
from modot_jax.io.images import open_image
from modot_jax.paper_datasets import PAPER_DATASETS

# Field of `Sample` to its NumPy dtype kinds, its stored dtype, and its axes after (H, W).
_ARRAY_FIELDS: dict[str, tuple[str, type, tuple[int, ...]]] = {
    "depth": ("f", np.float32, ()),
    "boundary": ("b", np.bool_, ()),
    "boundary_valid_mask": ("b", np.bool_, ()),
    "normals": ("f", np.float32, (3,)),
    "instances": ("iu", np.int32, ()),
    "semantics": ("iu", np.int32, ()),
}


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """A dataset layout's reader, and the properties that training and evaluation use.

    Attributes:
        name: The value of `data.layout` that selects it.
        open_split: Takes `config.data` and "train", "val" or "test". It raises `NoSuchSplitError`
            for a split that the dataset lacks.
        settings_type: A dataclass. Its fields are under `config.data.custom.NAME`, and
            `open_split` gets an instance as `config.settings`.
        download_hint: A sentence that is appended to errors about missing files.
        accepts_camera: Whether `open_split` uses `data.fov_degrees` and `data.intrinsics`.
        accepts_depth_metadata: Whether it uses `data.png_units_per_metre`, `data.depth_scale` and
            `data.depth_kind`.
        accepts_split_lists: Whether it uses `data.train_list`, `data.val_list` and
            `data.test_list`. A config that sets a field that is not accepted is rejected.
        has_all_split: Whether `open_split` also takes "all".
        overlap_check: What identifies a sample that occurs in two splits: its name, or the bytes
            of its "image" file.
        is_published: If True, models are evaluated under the "paper" protocol by default, else
            under "predict".
        zero_shot_max_depth: The depth cap of the "xian" protocol, in metres.
        uses_exif_camera: Whether a sample without a camera gets an `exif_camera` from the EXIF
            tags of its "image" file.
        label_depth_format: For relative labels with one unit: the format of the models that
            predict in that unit, and so are evaluated without alignment.
        has_label_directories: Whether it has the directories of the "folder" layout, which
            `modot data label` writes to and `modot data check` searches for unpaired files.
        has_stored_validation: Returns True if `data.val_count` was applied before it was stored.
        check_packable: Raises `InputError` if `modot data pack` would lose information.
        read_metadata: Returns the depth and camera settings, if files override or extend those of
            `config.data`. They are part of the content fingerprint.
        find_camera_file: Returns the file with the cameras of all samples, if there is one. Its
            digest is part of the content fingerprint.
    """

    name: str
    open_split: Callable[[DataConfig, str], Dataset]
    _: dataclasses.KW_ONLY
    settings_type: type | None = None
    download_hint: str = ""
    accepts_camera: bool = False
    accepts_depth_metadata: bool = False
    accepts_split_lists: bool = False
    has_all_split: bool = False
    overlap_check: Literal["names", "image_bytes", "none"] = "names"
    is_published: bool = False
    zero_shot_max_depth: float | None = None
    uses_exif_camera: bool = False
    label_depth_format: DepthFormat | None = None
    has_label_directories: bool = False
    has_stored_validation: Callable[[DataConfig], bool] | None = None
    check_packable: Callable[[DataConfig], object] | None = None
    read_metadata: Callable[[DataConfig], DatasetMetadata] | None = None
    find_camera_file: Callable[[DataConfig], Path | None] | None = None


DATASETS: registry.Registry[DatasetSpec] = registry.DATASETS


def register_dataset(spec: DatasetSpec) -> None:
    """Makes `spec.name` a value of `data.layout`. Each sample is validated as it is read.

    Raises:
        InputError: If the name is invalid or built in, or `settings_type` is not supported.
    """
    open_split = functools.partial(_open_custom_split, spec)
    DATASETS.add_custom(dataclasses.replace(spec, open_split=open_split))


def get_source_spec(dataset: Dataset) -> DatasetSpec:
    """Returns the spec of `dataset.layout`, which for a packed dataset is the one it was made from.

    That layout need not be registered, and a dataset that was built directly has none. The result
    then has the defaults, with the "paper" protocol for the latter.
    """
    default = DatasetSpec(dataset.layout, _reject_split, is_published=not dataset.layout)
    return DATASETS.find_entry(dataset.layout) or default


def _reject_split(config: DataConfig, split: str) -> Dataset:
    raise NoSuchSplitError(
        f"Cannot open the {split} split: data.layout={config.layout} is not registered."
    )


def _open_custom_split(spec: DatasetSpec, config: DataConfig, split: str) -> Dataset:
    """Calls `spec.open_split`, and adds a validating reader and an error per missing file.

    Raises:
        NoSuchSplitError: If the split has no samples.
        InputError: If the result is not a valid `Dataset`.
    """
    try:
        dataset = spec.open_split(config, split)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot open the {split} split of {config.layout} at data.root={config.root}: "
            f"{_describe_error(error)}"
        ) from error
    if not isinstance(dataset, Dataset):
        raise InputError(f"open_split of {config.layout} must return a Dataset, not {dataset!r}.")
    for field, hint in (("scale", DepthScale), ("depth_kind", DepthKind)):
        if (value := getattr(dataset, field)) not in get_args(hint):
            raise InputError(
                f"Dataset.{field} of {config.layout} must be one of {', '.join(get_args(hint))}, "
                f"not {value!r}."
            )
    if not dataset.refs:
        raise NoSuchSplitError(
            f"The {split} split of {config.layout} has no samples under data.root={config.root}."
        )
    try:
        cloudpickle.dumps(dataset.read)
    except Exception as error:  # Each unpicklable type raises its own exception class.
        raise InputError(
            f"The reader of {config.layout} cannot be sent to loader processes: {error!r}. Open "
            "files and create locks inside the reader, instead of capturing them."
        ) from error
    errors = dataset.errors
    if not (errors or dataset.digest):  # With a digest, the files may be remote.
        paths = dict.fromkeys(path for ref in dataset.refs for path in ref.files.values())
        errors = [f"{path} is missing." for path in paths if not Path(path).exists()]
    read = functools.partial(_read_validated_sample, dataset.read, dataset.has_boundaries)
    if spec.uses_exif_camera:
        read = functools.partial(_read_with_exif_camera, read)
    return dataclasses.replace(dataset, read=read, errors=errors)


def _read_with_exif_camera(read: Callable[[SampleRef], Sample], ref: SampleRef) -> Sample:
    sample = read(ref)
    if sample.camera or "image" not in ref.files:
        return sample
    image = open_image(ref.get_path("image"))
    height, width = sample.depth.shape  # The reader may have resized the image.
    camera = find_exif_camera(image)
    camera = camera and camera.resize(height / image.height, width / image.width)
    return dataclasses.replace(sample, exif_camera=camera)


def _read_validated_sample(
    read: Callable[[SampleRef], Sample], has_boundaries: bool, ref: SampleRef
) -> Sample:
    """Casts the arrays to their stored dtypes, and sets NaN, infinite and negative depth to 0."""
    try:
        sample = read(ref)
    except InputError:
        raise
    except Exception as error:  # `modot data check` reports each sample, and continues.
        raise InputError(f"Cannot read sample {ref.name}: {_describe_error(error)}") from error
    if not isinstance(sample, Sample):
        raise InputError(f"The reader must return a Sample for {ref.name}, not {type(sample)}.")
    if has_boundaries and sample.boundary is None:
        raise InputError(
            f"Sample.boundary of {ref.name} is None. Pass has_boundaries=False to Dataset, or "
            "return a boundary map with a boundary_valid_mask that is False where it is unlabeled."
        )
    image = np.asarray(sample.image)
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise InputError(
            f"Sample.image of {ref.name} is {image.dtype} {image.shape}; expected uint8 (H, W, 3)."
        )
    arrays: dict[str, Any] = {"image": image}
    for field, (kinds, dtype, trailing_axes) in _ARRAY_FIELDS.items():
        if getattr(sample, field) is None and field != "depth":
            continue
        values, shape = np.asarray(getattr(sample, field)), image.shape[:2] + trailing_axes
        if values.dtype.kind not in kinds or values.shape != shape:
            raise InputError(
                f"Sample.{field} of {ref.name} is {values.dtype} {values.shape}; expected "
                f"{np.dtype(dtype)} {shape}."
            )
        arrays[field] = values.astype(dtype, copy=False)
    depth = arrays["depth"]
    arrays["depth"] = np.where(np.isfinite(depth) & (depth > 0), depth, 0)
    return dataclasses.replace(sample, **arrays)


def _describe_error(error: Exception) -> str:
    """Formats the error with its line in the reader, since the command line prints no traceback."""
    location = traceback.extract_tb(error.__traceback__)[:2][-1]
    return f"{error!r} at {location.filename}, line {location.lineno}."


def _create_published_spec(
    name: str, open_split: Callable[[DataConfig, str], Dataset], download_hint: str, **fields: Any
) -> DatasetSpec:
    fields = {"is_published": True, "accepts_split_lists": True} | fields
    return DatasetSpec(name, open_split, download_hint=download_hint, **fields)


# Xian et al. state no depth caps. These are from PLDepth, MiDaS and NeWCRFs.
_NYUD_MAX_DEPTH, _IBIMS_MAX_DEPTH = 10.0, 50.0

DATASETS.add_builtins(
    DatasetSpec(
        "folder",
        folder.open_split,
        accepts_camera=True,
        accepts_depth_metadata=True,
        accepts_split_lists=True,
        has_all_split=True,
        overlap_check="image_bytes",
        uses_exif_camera=True,
        has_label_directories=True,
        read_metadata=folder.read_metadata,
    ),
    DatasetSpec("rooms", rooms.open_split),
    DatasetSpec(
        "packed",
        packed.open_split,
        download_hint=packed.DOWNLOAD_HINT,
        overlap_check="none",  # Checked by `modot data pack`. Names may repeat across splits.
        is_published=True,
        has_stored_validation=packed.has_validation,
    ),
    _create_published_spec(
        "ob_hypersim",
        hypersim.open_ob_hypersim_split,
        hypersim.OB_HYPERSIM_DOWNLOAD_HINT,
        # A packed dataset stores each sample's camera.
        check_packable=functools.partial(hypersim.require_metadata, name=hypersim.CAMERAS_FILE),
        find_camera_file=hypersim.find_camera_file,
    ),
    _create_published_spec(
        "hypersim",
        hypersim.open_hypersim_split,
        hypersim.HYPERSIM_DOWNLOAD_HINT,
        find_camera_file=hypersim.find_camera_file,
    ),
    _create_published_spec(
        "ob_future",
        iobe.open_ob_future_split,
        iobe.OB_FUTURE_DOWNLOAD_HINT,
        accepts_camera=True,
        label_depth_format=PAPER_DATASETS["ob_future"].depth,
    ),
    _create_published_spec(
        "nyud",
        nyud.open_multitask_split,
        nyud.MULTITASK_DOWNLOAD_HINT,
        zero_shot_max_depth=_NYUD_MAX_DEPTH,
    ),
    _create_published_spec(
        "nyud_mat", nyud.open_mat_split, nyud.MAT_DOWNLOAD_HINT, zero_shot_max_depth=_NYUD_MAX_DEPTH
    ),
    _create_published_spec(
        "nyud_tfds",
        nyud.open_tfds_split,
        nyud.TFDS_DOWNLOAD_HINT,
        accepts_split_lists=False,
        zero_shot_max_depth=_NYUD_MAX_DEPTH,
    ),
    _create_published_spec(
        "nyud_ocpp",
        nyud.open_ocpp_split,
        nyud.MAT_DOWNLOAD_HINT,
        zero_shot_max_depth=_NYUD_MAX_DEPTH,
    ),
    _create_published_spec(
        "nyud_ocpp_iobe",
        functools.partial(iobe.open_boundary_only_split, label_directory="ob"),
        iobe.BOUNDARY_ONLY_DOWNLOAD_HINT,
        zero_shot_max_depth=_NYUD_MAX_DEPTH,
    ),
    _create_published_spec(
        "ibims1", ibims.open_ibims_split, ibims.DOWNLOAD_HINT, zero_shot_max_depth=_IBIMS_MAX_DEPTH
    ),
    _create_published_spec(
        "ibims1_or",
        ibims.open_ibims_or_split,
        ibims.DOWNLOAD_HINT,
        zero_shot_max_depth=_IBIMS_MAX_DEPTH,
    ),
    _create_published_spec(
        "diode",
        laser_scans.open_diode_split,
        laser_scans.DIODE_DOWNLOAD_HINT,
        zero_shot_max_depth=350.0,
    ),
    _create_published_spec(
        "ob_diode", iobe.open_boundary_only_split, iobe.BOUNDARY_ONLY_DOWNLOAD_HINT
    ),
    _create_published_spec(
        "ob_entityseg", iobe.open_boundary_only_split, iobe.BOUNDARY_ONLY_DOWNLOAD_HINT
    ),
    _create_published_spec(
        "make3d", laser_scans.open_make3d_split, laser_scans.MAKE3D_DOWNLOAD_HINT
    ),
    _create_published_spec(
        "hr_wsi",
        stereo_video.open_hr_wsi_split,
        stereo_video.HR_WSI_DOWNLOAD_HINT,
        accepts_camera=True,
    ),
    _create_published_spec(
        "tum",
        stereo_video.open_tum_split,
        stereo_video.TUM_DOWNLOAD_HINT,
        accepts_camera=True,
        zero_shot_max_depth=10.0,
    ),
    _create_published_spec(
        "sintel",
        stereo_video.open_sintel_split,
        stereo_video.SINTEL_DOWNLOAD_HINT,
        zero_shot_max_depth=72.0,
    ),
    _create_published_spec(
        "kitti",
        laser_scans.open_kitti_split,
        laser_scans.KITTI_DOWNLOAD_HINT,
        zero_shot_max_depth=80.0,
    ),
)

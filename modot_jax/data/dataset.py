"""The types that all dataset readers share: `Sample`, `SampleRef`, `Dataset` and `Batch`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from modot_jax.errors import InputError
from modot_jax.geometry import Camera, DepthKind, DepthScale

PLAUSIBLE_MEDIAN_METERS = (0.05, 250.0)  # The limits of an image's median depth.
SPLITS = ("train", "val", "test")
EXTRA_ROLES = frozenset({"normals", "instances", "semantics"})  # Read only on request.


class NoSuchSplitError(InputError):
    """Raised if a valid dataset lacks the requested split."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """A decoded image and its pixel-aligned labels."""

    name: str
    image: np.ndarray  # (H, W, 3) uint8 RGB.
    depth: np.ndarray  # (H, W) float32, in the unit of `Dataset.scale`; 0 where unlabeled.
    boundary: np.ndarray | None = None  # (H, W) bool.
    # (H, W) bool: where `boundary` is labeled. None means everywhere.
    boundary_valid_mask: np.ndarray | None = None
    normals: np.ndarray | None = None  # (H, W, 3) float32; x right, y up, z towards the camera.
    instances: np.ndarray | None = None  # (H, W) int32.
    semantics: np.ndarray | None = None  # (H, W) int32.
    planes: np.ndarray | None = None  # (H, W) int32: plane IDs, starting at 1.
    plane_normals: np.ndarray | None = None  # (planes, 3) float32.
    camera: Camera | None = None
    annotators: np.ndarray | None = None  # (N, H, W) bool, the maps whose union is `boundary`.
    # From the image's EXIF tags, if `camera` is None. Evaluation uses it; training does not.
    exif_camera: Camera | None = None

    def convert_depth(self, source: DepthKind, target: DepthKind, depth: np.ndarray) -> np.ndarray:
        """Converts an (H, W) depth map between planar and ray depth, using `camera`.

        Raises `InputError` if the kinds differ and `camera` is None.
        """
        if source == target:
            return depth
        if self.camera is None:
            raise InputError(
                f"Converting the depth of {self.name} from {source} to {target} needs the camera. "
                "Set data.fov_degrees or data.intrinsics, in the config or in dataset.json, or "
                "pass --fov to `modot score`."
            )
        return self.camera.convert_depth(depth, source, target)


class SampleRef(NamedTuple):
    """The name of a sample, and its file paths by role, such as "image" and "depth"."""

    name: str
    files: Mapping[str, str]  # Strings, since `Path` objects are slow to create and to pickle.
    row: int | None = None  # The sample's index in a file that contains many samples.

    def get_path(self, role: str) -> Path:
        return Path(self.files[role])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One split, indexable by sample. It must be picklable, for the loader processes."""

    split: str
    refs: Sequence[SampleRef]
    read: Callable[[SampleRef], Sample]
    scale: DepthScale
    depth_kind: DepthKind
    has_boundaries: bool = True
    has_depth: bool = True
    # True if missing depth is the background of a render, rather than a sensor dropout.
    missing_depth_is_background: bool = False
    has_own_labels: bool = False  # True if modot generated the boundaries of a published dataset.
    layout: str = ""  # For a packed dataset, the layout of its source.
    digest: str | None = None  # Content hash, for datasets without one local file per sample.
    errors: Sequence[str] = ()  # Errors found without reading samples, such as missing files.
    short_side_px: int | None = None  # If set, `read` resizes each sample to this short side.
    unread_roles: frozenset[str] = frozenset()  # File roles that indexing skips.
    # The source samples' hashes, indexed by `SampleRef.row`. Only set for a packed dataset.
    sample_hashes: Sequence[str] = ()

    @property
    def is_metric(self) -> bool:
        return self.scale == "metric"

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, index: int) -> Sample:
        return self.read(self.refs[index]._replace(files=self.get_files(self.refs[index])))

    def __repr__(self) -> str:
        return f"Dataset({self.split}, {len(self)} samples)"

    def get_files(self, ref: SampleRef) -> dict[str, str]:
        """Returns the paths of `ref` by role, without `unread_roles`."""
        return {role: path for role, path in ref.files.items() if role not in self.unread_roles}

    def get_evenly_spaced_indices(self, count: int) -> list[int]:
        """Returns at most `count` indices, from the first sample to the last."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(int).tolist()

    def skip_extra_roles(self, keep: Collection[str] = ()) -> Self:
        """Returns a copy that reads none of `EXTRA_ROLES` except those in `keep`."""
        return dataclasses.replace(self, unread_roles=EXTRA_ROLES.difference(keep))


class Batch(NamedTuple):
    """The inputs and labels of one training step."""

    image: Any  # (B, H, W, 3) uint8.
    color_jitter: Any  # (B, 5), for `apply_color_jitter` to apply on the device.
    depth: Any  # (B, H, W) float32 in the model's unit and kind; 0 where there is no label.
    boundary: Any  # (B, H, W) bool.
    boundary_valid_mask: Any  # (B, H, W) bool: where `boundary` is labeled.
    instances: Any = None  # (B, H, W) int32, if a loss uses them; 0 for the background.
    has_unknown_scale: Any = (
        None  # (B,) bool, in a mixture: the samples whose depth is up to scale.
    )
    feature_maps: Any = None  # A tuple of a frozen encoder's (B, h, w, C) maps, if they are cached.

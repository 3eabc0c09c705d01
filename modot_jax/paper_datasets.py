"""Metadata of the paper's three training sets, which the authors' checkpoints do not record."""

import dataclasses

from modot_jax.geometry import DepthFormat

# The evaluation crop of Eigen et al., as (top, bottom, left, right) of a 480x640 NYUD-v2 image.
NYUD_EIGEN_CROP = (45, 471, 41, 601)


@dataclasses.dataclass(frozen=True)
class PaperDataset:
    """The depth format, image size and camera of one training set."""

    depth: DepthFormat  # Of the predictions of the authors' model.
    image_size: tuple[int, int]  # Height, width.
    fov_degrees: float | None  # Horizontal.


PAPER_DATASETS = {
    "ob_hypersim": PaperDataset(DepthFormat(3.05, "ray", 0.06, 100.0), (768, 1024), 60.0),
    "ob_future": PaperDataset(DepthFormat(None, "planar", 0.0392, 10.0), (1080, 1080), None),
    # The Kinect's focal length of 518.86 px at the cropped width of 560 px.
    "nyud": PaperDataset(DepthFormat(1.0, "planar", 0.001, 10.0), (425, 560), 56.71),
}

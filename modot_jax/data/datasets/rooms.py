"""Synthetic rooms, which are rendered on demand and need no files."""

from collections.abc import Callable, Sequence

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Dataset, NoSuchSplitError, Sample, SampleRef
from modot_jax.data.synthetic.render import render_room

Renderer = Callable[[str, Sequence[int], int, int], Sample]  # From name, seed, height and width.

_CACHED_PIXELS = 40_000_000  # About 1 GB of samples.
_SEED_STREAMS = {"train": 0, "test": 1, "val": 2}


def open_split(config: DataConfig, split: str) -> Dataset:
    """Opens a split of `data.rooms`. Raises `NoSuchSplitError` if its count is 0."""
    if not (count := getattr(config.rooms, f"{split}_count")):
        raise NoSuchSplitError(
            f"The rooms have no {split} split, since data.rooms.{split}_count=0."
        )
    height, width = config.rooms.image_size
    refs = [SampleRef(f"{split}_{index:05d}", {}) for index in range(count)]
    reader = _RoomReader(height, width)
    return Dataset(split, refs, reader, scale="metric", depth_kind="planar")


def render_sample(
    ref: SampleRef, height: int, width: int, render: Renderer = render_room
) -> Sample:
    """Renders the room whose random seed `ref.name` encodes, as in train_00007."""
    split, index = ref.name.split("_")
    return render(ref.name, (_SEED_STREAMS[split], int(index)), height, width)


class _RoomReader:
    """Caches rendered rooms up to `_CACHED_PIXELS`, since each epoch reads them again."""

    def __init__(self, height: int, width: int) -> None:
        self._size = height, width
        self._capacity = _CACHED_PIXELS // (height * width)
        self._cache: dict[str, Sample] = {}

    def __call__(self, ref: SampleRef) -> Sample:
        if ref.name in self._cache:
            return self._cache[ref.name]
        sample = render_sample(ref, *self._size)
        if len(self._cache) < self._capacity:
            self._cache[ref.name] = sample
        return sample

"""The Grain pipeline from a dataset to shuffled, augmented batches."""

import contextlib
import dataclasses
import multiprocessing
import signal
from collections.abc import Generator, Sequence

import grain
import numpy as np

from modot_jax.data.augmentation import NO_COLOR_JITTER, sample_color_jitter
from modot_jax.data.dataset import Batch, Dataset, Sample
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat, DepthKind
from modot_jax.parallel import init_worker

_SEED_STRIDE = 1_000_003  # The offset between the seeds of mixed datasets.


@dataclasses.dataclass(frozen=True)
class TrainingTransform:
    """Crops and flips a sample into an unbatched `Batch`, with depth in the model's format.

    `crop` is (height, width). A smaller image is zero-padded, and the padding is unlabeled.
    """

    crop: tuple[int, int]
    label_kind: DepthKind
    model_depth: DepthFormat
    random_flip: bool = True
    color_jitter: bool = True
    with_instances: bool = False
    has_unknown_scale: bool | None = None

    def __call__(self, sample: Sample, generator: np.random.Generator) -> Batch:
        height, width = self.crop
        top, left = generator.integers(
            np.maximum(np.subtract(sample.depth.shape, self.crop), 0) + 1
        )
        column_step = -1 if self.random_flip and generator.random() < 0.5 else 1

        def crop_array(values: np.ndarray) -> np.ndarray:
            window = values[top : top + height, left : left + width][:, ::column_step]
            padded = np.zeros((height, width, *values.shape[2:]), values.dtype)
            padded[: window.shape[0], : window.shape[1]] = window
            return padded

        def crop_or_fill(values: np.ndarray | None, default: bool | np.int32) -> np.ndarray:
            return crop_array(
                np.broadcast_to(default, sample.depth.shape) if values is None else values
            )

        depth = sample.convert_depth(self.label_kind, self.model_depth.kind, sample.depth)
        return Batch(
            image=crop_array(sample.image),
            color_jitter=sample_color_jitter(generator) if self.color_jitter else NO_COLOR_JITTER,
            depth=crop_array(depth) / np.float32(self.model_depth.output_scale),
            boundary=crop_or_fill(sample.boundary, False),
            boundary_valid_mask=crop_or_fill(
                sample.boundary_valid_mask, sample.boundary is not None
            ),
            instances=crop_or_fill(sample.instances, np.int32(0)) if self.with_instances else None,
            has_unknown_scale=None
            if self.has_unknown_scale is None
            else np.bool_(self.has_unknown_scale),
        )


def iterate_training_batches(
    dataset: Dataset,
    transform: TrainingTransform,
    batch_size: int,
    seed: int,
    steps: range,
    workers: int,
    host: tuple[int, int] = (0, 1),
    extra_sources: Sequence[tuple[Dataset, TrainingTransform, float]] = (),
) -> Generator[Batch, None, None]:
    """Yields the batch of each of `steps`. A batch depends only on `seed` and its step.

    `host` is (process index, process count): each process reads only its shard of each batch.
    Each of `extra_sources` is interleaved at its weight, relative to 1 for `dataset`.
    Raises `InputError` if one of the `workers` loader processes dies.
    """
    sources = [(dataset, transform, 1.0), *extra_sources]
    streams = [
        grain.MapDataset.source(samples)
        .seed(seed + index * _SEED_STRIDE)
        .shuffle()
        .repeat()
        .random_map(function)
        for index, (samples, function, _) in enumerate(sources)
    ]
    weights = [weight for *_, weight in sources]
    examples = grain.MapDataset.mix(streams, weights) if extra_sources else streams[0]
    process_index, process_count = host
    shards = examples.batch(batch_size // process_count, drop_remainder=True)
    host_shards = shards[
        steps.start * process_count + process_index : steps.stop * process_count : process_count
    ]
    reader = host_shards.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))
    iterator = iter(reader.mp_prefetch(grain.MultiprocessingOptions(workers), _init_loader_worker))
    with contextlib.closing(iterator):
        try:
            yield from iterator
        except RuntimeError as error:
            if "terminated unexpectedly" not in str(error):
                raise
            raise InputError(
                f"A data loader process has died: {str(error).partition('.')[0]}. If memory or "
                f"/dev/shm is exhausted, lower data.workers={workers}. Rerun the command to resume."
            ) from error


def _init_loader_worker(*_: int) -> None:
    if multiprocessing.parent_process():  # With no workers, this runs in the main process.
        init_worker()
        # A job scheduler sends SIGTERM to every process. Only the main process handles it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

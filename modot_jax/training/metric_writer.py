"""Writes training metrics to the progress bar and TensorBoard, and detects divergence."""

import collections
import logging
import math
import time
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from modot_jax import visualization
from modot_jax.config.schema import Config
from modot_jax.data.dataset import Batch
from modot_jax.errors import InputError
from modot_jax.io.progress import ProgressBar
from modot_jax.losses.registry import constrains_scale
from modot_jax.metrics.alignment import align
from modot_jax.training.sharding import is_primary_process
from modot_jax.training.train_step import StepReport

_log = logging.getLogger(__name__)

_STEPS_IN_FLIGHT = 2
_LOGS_PER_IMAGE = 10


class MetricWriter:
    """Logs step reports with a two-step delay, so that the host does not block on the device."""

    def __init__(self, name: str, directory: Path, steps: range, config: Config) -> None:
        self._stage_name, self._steps, self._config = name, steps, config
        self._event_writer = (
            _EventFileWriter(directory, steps.start + 1) if is_primary_process() else None
        )
        self._progress_bar = ProgressBar(
            desc=name,
            initial=steps.start,
            total=steps.stop,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]",
            mininterval=0.5,
            smoothing=0.1,
            disable=not is_primary_process(),
        )
        self._pending_reports: collections.deque[tuple[int, Batch, StepReport]] = (
            collections.deque()
        )
        self._buffered_scalars: dict[str, list[float]] = collections.defaultdict(list)
        self._finish_times: collections.deque[float] = collections.deque(maxlen=50)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress_bar.close()
        if self._event_writer:
            self._event_writer.close()

    def add_step_report(self, step: int, batch: Batch, report: StepReport) -> None:
        """Queues the report of the one-based `step`. Raises `InputError` if training diverged."""
        self._pending_reports.append((step, batch, report))
        if len(self._pending_reports) > _STEPS_IN_FLIGHT:
            self._process_report(*self._pending_reports.popleft())

    def write_validation_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Writes `metrics` under validation/, and restarts the throughput measurement."""
        if self._event_writer:
            self._event_writer.write_scalars(
                step, {f"validation/{k}": v for k, v in metrics.items()}
            )
        self._finish_times.clear()

    def flush_pending_metrics(self) -> None:
        """Blocks until all dispatched steps finish. Raises `InputError` if training diverged."""
        while self._pending_reports:
            self._process_report(*self._pending_reports.popleft())

    def _process_report(self, step: int, batch: Batch, report: StepReport) -> None:
        scalars = {name: float(value) for name, value in jax.device_get(report.scalars).items()}
        skipped_count = int(scalars.pop("skipped_steps"))
        nonfinite_count = int(scalars.pop("consecutive_nonfinite_steps"))
        self._progress_bar.update()
        if nonfinite_count:
            self._handle_nonfinite_step(step, nonfinite_count, scalars, report)
        else:
            self._record_finite_step(len(batch.image) * jax.process_count(), scalars, skipped_count)
        is_last, log_every = step == self._steps.stop, self._config.log_every
        if step % log_every == 0 or is_last:
            means = {
                name: sum(values) / len(values) for name, values in self._buffered_scalars.items()
            }
            self._buffered_scalars.clear()
            if self._event_writer:
                self._event_writer.write_scalars(step, means | {"skipped_steps": skipped_count})
        is_image_due = step % (log_every * _LOGS_PER_IMAGE) == 0 or is_last
        if self._event_writer and is_image_due and not nonfinite_count:
            sample = batch.image[0], batch.depth[0], batch.boundary[0]
            depth, boundary = jax.device_get((report.depth, report.boundary))
            if depth is not None and not constrains_scale(self._config.loss):
                depth = align(depth, batch.depth[0], "median")
            panels = visualization.make_comparison_panels(*sample, depth, boundary)
            self._event_writer.write_image(step, "sample", visualization.make_image_grid([panels]))

    def _record_finite_step(
        self, image_count: int, scalars: dict[str, float], skipped_count: int
    ) -> None:
        times = self._finish_times
        times.append(time.perf_counter())
        status = f"loss {scalars['loss/total']:.3f}"
        if skipped_count:
            status += f", {skipped_count} skipped"
        if len(times) > _STEPS_IN_FLIGHT + 1:
            scalars["images_per_second"] = image_count * (len(times) - 1) / (times[-1] - times[0])
            status = f"{scalars['images_per_second']:.3g} images/s, {status}"
        self._progress_bar.set_postfix_str(status, refresh=False)
        for name, value in scalars.items():
            self._buffered_scalars[name].append(value)

    def _handle_nonfinite_step(
        self, step: int, nonfinite_count: int, scalars: dict[str, float], report: StepReport
    ) -> None:
        """Warns, or raises `InputError` after `max_bad_steps` consecutive non-finite steps."""
        nonfinite_names = [name for name, value in scalars.items() if not math.isfinite(value)]
        reason = f"non-finite {', '.join(nonfinite_names) or 'BatchNorm statistics'}"
        if nonfinite_count < min(self._config.max_bad_steps, self._steps.stop):
            _log.warning("%s: skipped step %d: %s.", self._stage_name, step, reason)
            return
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((report.depth, report.boundary))):
            cause = "The network's output is not finite, so its weights have overflowed."
        elif nonfinite_names == ["gradient_norm"]:
            cause = "The losses are finite, so the overflow is in the backward pass."
        else:
            cause = "The output is finite, so check the labels and the weights of those losses."
        raise InputError(
            f"{self._stage_name} diverged: {nonfinite_count} consecutive steps failed, up to step "
            f"{step}, with {reason}. {cause} The checkpoints are intact. Lower "
            f"{self._stage_name}.learning_rate or set precision=float32, with a new --workdir."
        )


class _EventFileWriter:
    """Writes synchronously: on a full disk, `SummaryWriter` hangs instead of raising an error."""

    def __init__(self, directory: Path, first_step: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(directory / "events"), f".{time.time_ns()}")
        # Makes TensorBoard discard an interrupted run's events from `first_step` onward.
        self._write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._write_event(step, summary=summary.scalar(name, value))

    def write_image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self._write_event(step, summary=summary.image(name, pixels, dataformats="HWC"))

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, step: int, **contents: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **contents))
        self._writer.flush()

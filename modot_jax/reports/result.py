"""The result of an evaluation: its stored format, and whether two results are comparable."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modot_jax.io.serialization import get_field_values, get_stored_values, serialize_record
from modot_jax.metrics.depth import Metrics

SAVED_PREDICTIONS = "predictions"  # The only row of `modot score`.
_IGNORED_PROTOCOL_KEYS = ("precision", "model_unit", "metres_per_model_unit")
# The default protocols of `evaluate` and `score`. They differ only in their inference settings.
_DEFAULT_PROTOCOLS = {"predict", "paper"}

# Stored key to field. metrics.json has the summary's keys, and results.json has all of them.
_SUMMARY_KEYS = {
    "split": "split",
    "images": "image_count",
    "images_without_depth": "missing_depth_count",
    "images_without_boundaries": "missing_boundary_count",
    "protocol": "protocol",
    "protocol_in_words": "protocol_description",
}
_RESULT_KEYS = {"name": "name", **_SUMMARY_KEYS, "rows": "rows", "paper": "published_metrics"}
# Added after version 0.1.0. Both files have these keys, unless the value is zero or empty.
_OPTIONAL_KEYS = {
    "data_digests": "data_digests",
    "training_samples_excluded": "excluded_training_count",
    "training_samples_included": "included_training_count",
}
_SCORES_KEYS = {
    "metrics": "metrics",
    "intervals": "intervals",
    "curve": "curve",
    "per_image": "per_image",
    "best": "best",
    "worst": "worst",
}


class Example(NamedTuple):
    """A rendered sample. It is stored as a JSON array, so the field order is fixed."""

    name: str
    metric: str
    value: float
    jpeg_base64: str


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores of one stage, baseline or directory of predictions."""

    metrics: Metrics
    intervals: dict[str, list[float]]  # 95% confidence intervals, by bootstrap over the images.
    curve: list[list[float]] | None  # Precision and recall, by threshold.
    per_image: list[tuple[str, Metrics]]
    best: list[Example]
    worst: list[Example]


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The scores of a model, or of saved predictions, on one split.

    Attributes:
        missing_depth_count: Images without valid depth, which the depth metrics exclude.
        missing_boundary_count: Images without boundary labels, which the boundary metrics exclude.
        protocol: The resolved evaluation settings.
        protocol_description: The same settings, as sentences.
        rows: The scores by stage ("stage1", "refiner") or baseline.
        published_metrics: The paper's results by stage, if they have the same data and protocol.
        preview_image: An (H, W, 3) uint8 grid of a few images, targets and predictions.
        data_digests: Hashes of the decoded "images", "depth", "boundaries" and "cameras", where
            available.
        excluded_training_count: The model's training samples that were not scored.
        included_training_count: The model's training samples that `image_count` includes.
    """

    name: str
    split: str
    image_count: int
    missing_depth_count: int
    missing_boundary_count: int
    protocol: dict[str, Any]
    protocol_description: list[str]
    rows: dict[str, Scores]
    published_metrics: dict[str, Metrics] = dataclasses.field(default_factory=dict)
    preview_image: np.ndarray | None = None
    data_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    excluded_training_count: int = 0
    included_training_count: int = 0

    @property
    def sample_names(self) -> list[str]:
        """The sorted names of the scored samples."""
        return sorted(name for name, _ in next(iter(self.rows.values())).per_image)

    def as_json(self) -> dict[str, Any]:
        """Returns the contents of metrics.json. Saved predictions have top-level metrics."""
        summary = get_stored_values(self, _SUMMARY_KEYS) | _get_optional_values(self)
        if scores := self.rows.get(SAVED_PREDICTIONS):
            return scores.metrics | summary | {"intervals": scores.intervals}
        summary |= {row: scores.metrics for row, scores in self.rows.items()}
        summary["intervals"] = {row: scores.intervals for row, scores in self.rows.items()}
        return summary | ({"paper": self.published_metrics} if self.published_metrics else {})

    def format_heading(self) -> str:
        """Returns one sentence with the split, the protocol name and the sample counts."""
        parts = [
            f"Split: {self.split}, {self.image_count} images",
            f"protocol: {self.protocol['name']}",
        ]
        if count := self.excluded_training_count:
            parts.append(f"{count} more were excluded because the model was trained on them")
        if count := self.included_training_count:
            parts.append(f"not held out: the model was trained on {count} of them")
        if count := self.missing_depth_count:
            parts.append(f"{count} have no valid depth")
        if count := self.missing_boundary_count:
            parts.append(f"{count} have no boundary labels")
        return "; ".join(parts) + "."


def serialize_result(result: EvaluationResult) -> dict[str, Any]:
    """Returns an entry of results.json. The format has a "picture" key, which is always null."""
    schema = {EvaluationResult: _RESULT_KEYS, Scores: _SCORES_KEYS}
    return serialize_record(result, schema) | _get_optional_values(result) | {"picture": None}


def deserialize_result(stored: dict[str, Any]) -> EvaluationResult:
    """Reads an entry of results.json. Raises `KeyError` if a key is missing."""
    rows = {
        name: Scores(**get_field_values(scores, _SCORES_KEYS))
        for name, scores in stored["rows"].items()
    }
    key_map = _RESULT_KEYS | {key: field for key, field in _OPTIONAL_KEYS.items() if key in stored}
    return EvaluationResult(**get_field_values(stored | {"rows": rows}, key_map))


def _get_optional_values(result: EvaluationResult) -> dict[str, Any]:
    return {key: value for key, value in get_stored_values(result, _OPTIONAL_KEYS).items() if value}


def list_comparison_warnings(results: Sequence[EvaluationResult]) -> list[str]:
    """Returns warnings about differences in data or protocol between any two of `results`."""
    pairs = itertools.combinations(results, 2)
    warnings = format_differences(name for pair in pairs for name in _list_differences(*pair))
    if len(results) > 1 and (names := [run.name for run in results if not run.data_digests]):
        warnings.append(
            f"There are no data digests for {', '.join(names)}, so only the sample names were "
            "compared. Evaluate again to compare the contents."
        )
    return warnings


def list_data_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Lists the differing components among those in both results' `data_digests`."""
    return [
        f"the dataset's {name}" for name in first if first[name] != second.get(name, first[name])
    ]


def format_differences(differences: Iterable[str]) -> list[str]:
    """Returns one warning, or none if there are no `differences`."""
    names = ", ".join(dict.fromkeys(differences))
    return [f"These runs differ in {names}, so their metrics may not be comparable."] * bool(names)


def _list_differences(first: EvaluationResult, second: EvaluationResult) -> list[str]:
    has_saved_predictions = SAVED_PREDICTIONS in first.rows.keys() | second.rows.keys()
    if first.data_digests.keys() & second.data_digests.keys():
        differences = list_data_differences(first.data_digests, second.data_digests)
    else:
        # The split of `score --truth` is a path.
        differences = ["split"] if first.split != second.split and not has_saved_predictions else []
        if first.sample_names != second.sample_names:
            differences.append("images")
    ignored_keys = set(_IGNORED_PROTOCOL_KEYS)
    protocol_names = {first.protocol["name"], second.protocol["name"]}
    if has_saved_predictions and protocol_names <= _DEFAULT_PROTOCOLS:
        ignored_keys.add("name")
    return differences + [
        key
        for key, value in first.protocol.items()
        if key not in ignored_keys and second.protocol.get(key, value) != value
    ]

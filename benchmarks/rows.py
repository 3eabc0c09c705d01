"""The table of benchmark rows. The function of row `name` is `measure_name`."""

from benchmarks.runner import Row

DEVICE_ROW = Row("network.get_device_metadata")
# The pytest arguments of each `errors` row. `-k` selects the GPU implementations.
PARITY_SELECTIONS = {
    "outputs": ["tests/models/test_parity.py", "-k", "float32_outputs and gpu"],
    "bfloat16": ["tests/models/test_parity.py", "-k", "bfloat16 and (gpu or cudnn)"],
    "stage1": ["tests/training/test_parity.py", "-k", "stage1 and gpu"],
    "refiner": ["tests/training/test_parity.py", "-k", "refiner and gpu"],
    "operations": ["tests/ops/test_implementations.py", "-k", "gpu or cudnn"],
}
_VGA, _CROP, _HYPERSIM = (480, 640), (320, 320), (768, 1024)


def list_rows(platform: str) -> list[Row]:
    """Returns the rows for "cpu", "gpu" or "tpu", in priority order in case of a timeout."""
    is_cpu = platform == "cpu"
    # On a CPU, `slim` measures the training loop's overhead, since `large` would take hours.
    loop_overhead_rows = [
        Row("network.measure_step", ("slim", "bfloat16", 2, (192, 256))),
        Row("commands.measure_training", ("slim", 2, (192, 256), 120)),
    ]
    return [
        *(_list_cpu_rows() if is_cpu else _list_accelerator_rows(platform)),
        Row("commands.measure_predict", ("large", _VGA, _VGA)),
        *(
            Row("commands.measure_predict", ("large", training_shape, (3000, 4000)))
            for training_shape in (_VGA, _HYPERSIM)
        ),
        *(Row("commands.measure_pipeline", (crop,)) for crop in (_CROP, _HYPERSIM)),
        *(
            Row("network.measure_inference", (size, "bfloat16", _VGA))
            for size in ("slim", "tiny", "small", "base")
        ),
        *(
            Row("network.measure_inference", ("tiny", "float32", shape, True))
            for shape in ((321, 481), (375, 1242))
        ),
        *(Row("network.measure_sharpening", (shape,)) for shape in (_VGA, _HYPERSIM)),
        Row("network.measure_ranking_loss", ("nyud_relative", 3, (128, 192))),
        Row("network.measure_ranking_loss", ("hr_wsi", 1, (448, 448))),
        *(loop_overhead_rows if is_cpu else []),
        *(
            Row("commands.measure_predict_many", ("slim", _VGA, 200, shape_count))
            for shape_count in (1, 50)
        ),
        *(
            Row("labelling.measure_label", (_HYPERSIM, variant))
            for variant in ("depth", "normals", "blurred")
        ),
        Row("metrics.measure_per_image", (_HYPERSIM,)),
        Row("metrics.measure_sharpness", (_HYPERSIM,)),
        Row("metrics.measure_ods", (_HYPERSIM,)),
        Row("metrics.measure_ods_worst_case", ((1080, 1080),)),
        Row("commands.measure_endurance", ("nano", (32, 48), 2000)),
        *(
            Row("network.measure_communication", ("large", 8, _CROP, state_layout))
            for state_layout in ("copied", "sharded")
        ),
    ]


def _list_cpu_rows() -> list[Row]:
    precisions = "float32", "bfloat16"
    return [
        *(Row("network.measure_inference", ("large", x, _VGA)) for x in precisions),
        *(Row("network.measure_step", ("large", x, 2, _CROP)) for x in precisions),
        Row("commands.measure_training", ("large", 2, _CROP, 0)),
    ]


def _list_accelerator_rows(platform: str) -> list[Row]:
    rows = []
    for attention in ("xla", "cudnn") if platform == "gpu" else ("xla",):
        rows += [
            Row("network.measure_step", ("large", "bfloat16", 8, _CROP, "stage1", attention)),
            Row("network.measure_step", ("large", "bfloat16", 8, _HYPERSIM, "stage2", attention)),
            Row("network.measure_inference", ("large", "bfloat16", _HYPERSIM, True, attention)),
        ]
    return [
        *rows,
        *(Row("commands.measure_errors", (selection,)) for selection in PARITY_SELECTIONS),
        Row("commands.measure_training", ("large", 8, _CROP, 200)),
    ]

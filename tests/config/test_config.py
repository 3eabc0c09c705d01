import ast
import contextlib
import math
import operator
import shutil

import pytest

from modot_jax.config import default_config, load_config, load_preset
from modot_jax.config.reference import render_page
from modot_jax.errors import InputError
from tests.factories import CONFIG_DIRECTORY


def load_preset_file(name="ob_hypersim", **overrides):
    return load_config(CONFIG_DIRECTORY / f"{name}.py", overrides)


@pytest.mark.parametrize(
    ("name", "stage1", "stage2", "loss"),
    [
        ("ob_hypersim", (50_000, 8, (320, 320), 20_000), (20_000, 8, 3e-4), (1.1, 0)),
        ("ob_future", (43_180, 8, (320, 320), 0), (43_170, 4, 5e-5), (1.7, 0.1)),
        ("nyud", (9_950, 4, None, 9_000), (9_950, 4, 3e-3), (1.1, 0.1)),
    ],
)
def test_preset_matches_paper(name, stage1, stage2, loss):
    config = load_preset_file(name)
    first, second = config.stage1, config.stage2
    assert (first.steps, first.batch_size, first.crop, first.constraint_start) == stage1
    assert (second.steps, second.batch_size, second.learning_rate) == stage2
    assert (config.loss.background_weight, config.loss.smoothness_weight) == loss
    assert (config.model.size, first.learning_rate, second.crop) == ("large", 3e-5, None)


def test_override_is_parsed_as_field_type():
    config = load_preset_file(**{
        "data.root": "2024", "stage1.steps": "1e3", "stage1.crop": "300,420", "init_from": "a b",
        "stage1.horizon": "None", "stage2.crop": "(64, 96)", "evaluation.flip": "false",
        "precision": "float32", "model.pretrained": "", "stage2.learning_rate": "1",
    })  # fmt: skip
    assert (config.data.root, config.init_from, config.precision) == ("2024", "a b", "float32")
    assert config.stage1.steps == 1000
    assert (config.stage1.crop, config.stage2.crop) == ((300, 420), (64, 96))
    assert config.stage1.horizon is None and config.model.pretrained is None
    assert config.evaluation.flip is False and isinstance(config.stage2.learning_rate, float)


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("stage1.stesp", "1", "Did you mean steps"),
        ("stage1", "1", "is a group"),
        ("seed.x", "1", "single value"),
        ("stage1.steps", "1.5", "an integer"),
        ("stage1.steps", "-1", "at least 0"),
        ("stage1.crop", "320", "list of 2"),
        ("precision", "float16", "one of bfloat16, float32"),
        ("data.fov_degrees", "60", "does not accept fov_degrees=60"),
        ("model.size", "huge", "one of nano"),
        ("data.png_units_per_metre", "0.001", "for millimeters it is 1000"),
        ("stage1.crop", "0,8", r"crop must be at least 1, not \(0, 8\)"),
        ("stage2.microbatches", "3", "divisor of batch_size=8, not 3"),
        ("loss.pairs.edge", "4", "edge must be a multiple of 3, not 4"),
        ("model.max_depth", "0.01", "above min_depth=.*, not 0.01"),
        ("data.train_share", "0", "above 0 and at most 1, not 0"),
        ("evaluation.ods_max_distance", "2", "between 0 and 0.03, not 2"),
        ("evaluation.alignment", "factor", "requires factor"),
        ("evaluation.depth_range", "5,1", "0 < min < max"),
        ("evaluation.region", "4,4,0,9", "0 <= top < bottom"),
    ],
)
def test_invalid_override_is_rejected(field, text, message):
    with pytest.raises(InputError, match=message):
        load_preset_file(**{field: text})


def test_default_config_rejects_unknown_field():
    with pytest.raises(AttributeError, match="stesp"):
        default_config().stage1.stesp = 1


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_fuzzed_override_is_parsed_or_rejected(generator):
    tokens = [*"10-.e,()[]{}' j", "999", "None"]
    validators = {
        "stage1.steps": lambda x: type(x) is int and x >= 0,
        "stage1.crop": lambda x: x is None or [type(n) is int and n > 0 for n in x] == [True] * 2,
        "precision": lambda x: x in ("bfloat16", "float32"),
        "model.max_depth": lambda x: x is None or (type(x) is float and 0.001 < x < math.inf),
    }
    defaults, accepted_count = default_config(), 0
    for _ in range(300):
        text = "".join(generator.choice(tokens, generator.integers(1, 6)))
        field = str(generator.choice(list(validators)))
        with contextlib.suppress(InputError):
            value = operator.attrgetter(field)(load_config(defaults, {field: text}))
            assert validators[field](value), (field, text)
            assert value == (ast.literal_eval(text.strip() or "None")), (field, text)
            accepted_count += 1
    assert 0 < accepted_count < 150


def test_choice_named_none_differs_from_none():
    assert load_preset_file(**{"evaluation.alignment": "none"}).evaluation.alignment == "none"
    assert load_preset_file(**{"evaluation.alignment": "None"}).evaluation.alignment is None


@pytest.mark.parametrize("name", ["improved", "nyud_ocpp"])
def test_derived_preset_loads_after_copying(tmp_path, name):
    path = shutil.copy(CONFIG_DIRECTORY / f"{name}.py", tmp_path / "copy.py")
    assert load_config(path) == load_preset_file(name)


def test_nyud_ocpp_overrides_nyud_settings():
    config = load_preset_file("nyud_ocpp")
    assert (config.stage1.steps, config.stage2.steps) == (8_200, 8_200)
    assert (config.stage1.constraint_start, config.evaluation.ods_max_distance) == (0, 0.0075)


def test_load_preset_rejects_unknown_name():
    with pytest.raises(InputError, match="no preset 'nyu'; expected one of demo"):
        load_preset("nyu")


def test_configuration_page_is_current():
    page = (CONFIG_DIRECTORY.parent / "docs/configuration.md").read_text(encoding="utf-8")
    assert page == render_page(), "docs/configuration.md is stale. Run `make docs`."

"""`modot report`, the comparison of results, and the table formats."""

import csv
import re

import numpy as np
import pytest

from modot_jax.reports.sweep_summary import serialize_summary, summarize_sweep
from modot_jax.reports.tables import format_markdown_cells, format_text_cells
from modot_jax.weights.model_io import write_model
from tests.evaluation.helpers import LINE, run_score
from tests.factories import create_random_model, run_cli, save_array, write_folder_dataset
from tests.formats import extract_sample


def score_depth(root, report_directory):
    arguments = ["--predictions", root / "depth", "--truth", root, "--report", report_directory]
    assert run_cli("score", "depth", *arguments) == 0
    return report_directory


def compare_reports(first, second, capsys):
    """Returns the terminal's warnings, and the text of each output that can have warnings."""
    output_directory = first.with_name("comparison")
    capsys.readouterr()
    assert run_cli("report", first, second, "--output", output_directory) == 0
    names = "report.html", "table.md", "table.tex"
    return [capsys.readouterr().err, *((output_directory / name).read_text() for name in names)]


def test_report_warns_about_different_depth(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", 2)
    first = score_depth(root, tmp_path / "first")
    np.save(root / "depth/room0.npy", np.load(root / "depth/room0.npy") / 2)
    for text in compare_reports(first, score_depth(root, tmp_path / "second"), capsys):
        assert "s depth, so their metrics may not be comparable" in text


def test_report_accepts_renamed_samples(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", 2)
    first = score_depth(root, tmp_path / "first")
    for path in list(root.glob("*/room0.*")):
        path.rename(path.with_stem("z"))
    for text in compare_reports(first, score_depth(root, tmp_path / "second"), capsys):
        assert "differ in" not in text


@pytest.mark.xdist_group("runs")
@pytest.mark.parametrize("task", ["depth", "boundaries"])
def test_report_accepts_same_samples_from_evaluate_and_score(tmp_path, capsys, task):
    root = write_folder_dataset(tmp_path / "data/test", 2)
    write_model(create_random_model(refiner=False), tmp_path / "model")
    config = ["--config=folder", f"--config.data.root={root.parent}"]
    options = ["--config.evaluation.ods=false", "--report"]
    first, second = tmp_path / "first", tmp_path / "second"
    assert run_cli("evaluate", tmp_path / "model", *config, *options, first) == 0
    files = ["--predictions", root / task, "--truth", root]
    assert run_cli("score", task, *files, *options, second) == 0
    for text in compare_reports(first, second, capsys):
        assert "differ in" not in text


def test_report_warns_about_missing_digests(tmp_path, capsys):
    first, second = (extract_sample("report_1", tmp_path / name) for name in "ab")
    for text in compare_reports(first, second, capsys):
        assert "only the sample names were compared" in text and "differ in" not in text


def test_names_are_escaped_in_every_format(tmp_path):
    name = "=1+1<img src=x onerror=alert(1)>|$\\input{x}_%"
    save_array(tmp_path / f"target/{name}.png", LINE)
    save_array(tmp_path / f"{name}/{name}.png", LINE)
    assert run_score(tmp_path, "boundaries", "--report", tmp_path / "report", predictions=name)
    text = {path.name: path.read_text(encoding="utf-8") for path in (tmp_path / "report").iterdir()}
    assert "<img src=x" not in text["report.html"] and "&lt;img src=x" in text["report.html"]
    sources = re.findall(r'(?:src|href)="([^"]*)"', text["report.html"])
    assert sources and all(source.startswith("data:image/") for source in sources)
    assert "://" not in text["report.html"] and "<script" not in text["report.html"]
    assert next(csv.DictReader(text["per_image.csv"].splitlines()))["image"] == f"'{name}"
    assert r"\<img" in text["table.md"] and r"\|" in text["table.md"]
    assert r"\textbackslash{}input\{x\}\_\%" in text["table.tex"]


def test_report_rejects_ambiguous_directory(tmp_path, capsys):
    root, workdir = write_folder_dataset(tmp_path / "data", 1), tmp_path / "run"
    (workdir / "report").mkdir(parents=True)
    score_depth(root, workdir)
    assert run_cli("report", workdir, "--output", tmp_path / "output") == 0
    score_depth(root, workdir / "report")
    assert run_cli("report", workdir, "--output", tmp_path / "output") == 1
    assert "has two reports" in capsys.readouterr().err
    assert run_cli("report", workdir / "results.json", "--output", tmp_path / "output") == 0
    assert run_cli("report", workdir / "results.json", "--output", workdir) == 1


def test_table_cells_are_not_parsed_as_numbers():
    cells = [["", "rmse"], ["1e3", "0.1000"], ["007", "2.0000"]]
    assert format_text_cells(cells).split() == ["rmse", "1e3", "0.1000", "007", "2.0000"]
    assert format_markdown_cells(cells).splitlines()[2].split() == ["|", "1e3", "|", "0.1000", "|"]


def test_markdown_cell_is_escaped_once():
    assert r"| a\|b\_c " in format_markdown_cells([["", "rmse"], ["a|b_c", "-"]])


def test_sweep_summary_keeps_stored_keys():
    runs = {
        seed: {"stage1": {"rmse": seed}, "protocol": {"alignment": "none"}} for seed in (0, 1, 2)
    }
    [summary] = summarize_sweep({"base": runs})
    assert serialize_summary(summary) == {
        "variant": "base", "stage": "stage1", "seeds": [0, 1, 2], "alignment": "none",
        "mean": {"rmse": 1}, "deviation": {"rmse": 1},
    }  # fmt: skip

import shutil

import pytest

from modot_jax.errors import InputError
from modot_jax.io.safe_write import (
    MANIFEST_FILE,
    check_replaceable,
    is_own_file,
    remove_own_file,
    write_text,
)


def test_copied_directory_keeps_ownership(tmp_path):
    write_text(tmp_path / "original/a.txt", "first")
    path = shutil.copytree(tmp_path / "original", tmp_path / "copy") / "a.txt"
    write_text(path, "second")
    assert path.read_text() == "second"


def test_renamed_output_is_not_replaced(tmp_path):
    write_text(tmp_path / "a.txt", "first")
    path = (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    with pytest.raises(InputError, match=r"Cannot replace .*b\.txt"):
        write_text(path, "second")
    assert sorted(child.name for child in tmp_path.iterdir()) == [MANIFEST_FILE, "b.txt"]


@pytest.mark.parametrize("existing_text", ["", "scores"], ids=["empty", "identical"])
def test_foreign_file_is_replaced_if_empty_or_identical(tmp_path, existing_text):
    (path := tmp_path / "a.txt").write_text(existing_text)
    write_text(path, "scores")
    assert is_own_file(path)


def test_truncated_manifest_entry_leaves_other_entries_valid(tmp_path):
    write_text(tmp_path / "a.txt", "first")
    with (tmp_path / MANIFEST_FILE).open("a") as manifest:
        manifest.write('["3a7b')
    write_text(tmp_path / "b.txt", "second")
    assert is_own_file(tmp_path / "a.txt") and is_own_file(tmp_path / "b.txt")


def test_unchanged_output_does_not_grow_manifest(tmp_path):
    for _ in range(3):
        write_text(tmp_path / "a.txt", "same")
    assert len((tmp_path / MANIFEST_FILE).read_text().splitlines()) == 1


def test_linked_manifest_is_not_appended_to(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / MANIFEST_FILE).symlink_to("notes.txt")
    write_text(tmp_path / "a.txt", "scores")
    assert (tmp_path / "notes.txt").read_text() == "notes"
    assert (tmp_path / "a.txt").read_text() == "scores"


def test_check_replaceable_reports_each_conflict(tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").write_text("notes")
    (tmp_path / "link").symlink_to("missing")
    with pytest.raises(InputError) as error:
        check_replaceable(tmp_path / name for name in ("directory", "file/a.txt", "link", "new"))
    for expected in ("directory (a directory)", "file (not a directory)", "link (a symbolic link)"):
        assert expected in str(error.value)


def test_remove_own_file_keeps_modified_file(tmp_path):
    paths = [tmp_path / "unmodified.txt", tmp_path / "modified.txt"]
    for path in paths:
        write_text(path, "scores")
    paths[1].write_text("notes")
    for path in paths:
        remove_own_file(path)
    assert [path.exists() for path in paths] == [False, True]

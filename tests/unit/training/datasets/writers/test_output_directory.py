from pathlib import Path

import pytest

from ml_backend.errors import InputError
from training.datasets.writers.output_directory import open_output_directory


def write_files(directory, files):
    with open_output_directory(directory) as output:
        for name, text in files.items():
            (output.staging_directory / name).parent.mkdir(exist_ok=True)
            (output.staging_directory / name).write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".fourclick" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_open_output_directory_replaces_generated_files_and_keeps_user_files(tmp_path):
    write_files(tmp_path, {"labels/stale.txt": "old", "data.yaml": "old"})
    (tmp_path / "notes.md").write_text("user")
    write_files(tmp_path, {"data.yaml": "new"})
    assert read_files(tmp_path) == {"data.yaml": "new", "notes.md": "user"}
    assert not (tmp_path / "labels").exists()


def test_open_output_directory_rejects_unrelated_directory(tmp_path):
    (tmp_path / "data.yaml").write_text("user")
    with pytest.raises(InputError, match="is not empty"):
        write_files(tmp_path, {"data.yaml": "new"})
    assert list(tmp_path.iterdir()) == [tmp_path / "data.yaml"]


@pytest.mark.parametrize(
    ("user_file_name", "expected_message"),
    [("stale.txt", "was modified"), ("data.yaml", "was modified"), ("added.txt", "was not written by fourclick")],
)
def test_open_output_directory_never_overwrites_user_file(tmp_path, user_file_name, expected_message):
    write_files(tmp_path, {"stale.txt": "old", "data.yaml": "old"})
    (tmp_path / user_file_name).write_text("user")
    expected_files = read_files(tmp_path)
    with pytest.raises(InputError, match=expected_message):
        write_files(tmp_path, {"data.yaml": "new", "added.txt": "new"})
    assert read_files(tmp_path) == expected_files


def test_open_output_directory_rejects_symlink_to_outside(tmp_path):
    write_files(tmp_path / "output", {})
    (tmp_path / "outside").mkdir()
    (tmp_path / "output" / "labels").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="outside"):
        write_files(tmp_path / "output", {"labels/a.txt": "new"})
    assert read_files(tmp_path / "outside") == {}


def test_open_output_directory_rejects_concurrent_writer(tmp_path):
    with open_output_directory(tmp_path), pytest.raises(InputError, match="Another process"):
        write_files(tmp_path, {})


def test_open_output_directory_recovers_from_interrupted_commit(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.txt": "old", "b.txt": "old"})
    replace_path, moved_names = Path.replace, []

    def interrupt_second_move(source, target):
        if source.parent.name == "staging":
            if moved_names:
                raise KeyboardInterrupt
            moved_names.append(source.name)
        return replace_path(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_second_move)
        write_files(tmp_path, {"a.txt": "interrupted", "b.txt": "interrupted"})
    write_files(tmp_path, {"a.txt": "new"})
    assert read_files(tmp_path) == {"a.txt": "new"}

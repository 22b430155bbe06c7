import errno
import os

import pytest

from ml_backend.errors import BusyError, InputError, WeightsError
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.store import MAX_STORED_UPDATES, MAX_STORED_VERSIONS, ProjectStore
from tests.support.model_versions import (
    add_placeholder_update,
    add_placeholder_version,
    add_version,
    stage_placeholder_version,
)


@pytest.fixture
def project(tmp_path):
    return ProjectStore(tmp_path, 1)


def test_add_run_prunes_all_but_newest_active_and_previous_versions(project):
    versions = [add_placeholder_version(project, seed, passed=seed < 3) for seed in range(10)]
    assert project.list_versions() == versions[1:3] + versions[-MAX_STORED_VERSIONS:]
    assert [project.roll_back(), project.roll_back()] == [versions[1], "base"]


def test_add_detector_update_keeps_history_and_version_list_short(project):
    trained_version = add_placeholder_version(project, 1)
    updates = [add_placeholder_update(project, seed) for seed in range(MAX_STORED_VERSIONS + 1)]
    assert project.read_record().history == ["base", trained_version, updates[-1]]
    assert project.list_versions() == [trained_version, *updates[-MAX_STORED_UPDATES:]]


@pytest.mark.parametrize("select_base", [ProjectStore.roll_back, lambda project: project.promote_version("base")])
def test_add_detector_update_does_not_undo_manual_selection(project, select_base):
    add_placeholder_update(project, 1)
    select_base(project)
    with pytest.raises(BusyError):
        add_placeholder_update(project, 2)
    assert project.read_record().active_version == "base"
    project.resume_detector_updates()
    assert add_placeholder_update(project, 2) == project.read_record().active_version


def test_roll_back_does_not_pin_unchanged_detector(project):
    add_placeholder_version(project, 1)
    project.roll_back()
    assert not project.read_record().is_detector_pinned


def test_roll_back_rejects_base_version(project):
    with pytest.raises(InputError, match="no previous version"):
        project.roll_back()


def test_add_run_does_not_promote_after_concurrent_rollback(project):
    add_placeholder_version(project, 1)
    initial_history = project.read_record().history
    project.roll_back()
    add_version(project, stage_placeholder_version(project, 2), initial_history=initial_history)
    assert project.read_record().active_version == "base"


def test_add_run_changes_nothing_on_full_disk(project, monkeypatch):
    active_version = add_placeholder_version(project, 1)
    staging_directory = stage_placeholder_version(project, 2)

    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match="No space"):
        add_version(project, staging_directory)
    assert load_active_model(project, None).version == active_version
    assert not list(project.directory.rglob("*.partial"))


def test_update_identity_archives_project_with_reused_id(project):
    project.update_identity("Old", "2026")
    version = add_placeholder_version(project, 1)
    project.update_identity("New", "2027")
    assert project.read_record().active_version == "base"
    assert list(project.directory.glob(f"former-*/versions/{version}/model.json"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "is corrupt"),
        ("[]", "is corrupt"),
        ('{"format": 1, "history": ["../x"]}', "is corrupt"),
        ('{"format": 2}', "has format 2, expected 1"),
    ],
)
def test_read_record_rejects_invalid_file(project, content, expected_message):
    project.directory.mkdir(parents=True)
    (project.directory / "project.json").write_text(content)
    with pytest.raises(WeightsError, match=expected_message):
        project.read_record()

"""Helpers for exporting the mock Label Studio's project."""

from ml_backend.label_studio.schemas import ProjectInfo
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from training.datasets.project_export import export_project


def run_export(mock_label_studio, output_directory, **settings):
    project_info = ProjectInfo(**mock_label_studio.project)
    return export_project(read_settings(**settings), project_info, output_directory, None, ignore_progress)


def list_image_requests(mock_label_studio):
    return [path for path, _ in mock_label_studio.seen if path.startswith("/data/")]

import pytest

from ml_backend.preannotation.few_shot import fitting
from tests.support.scattered_shapes import create_labeled_image


@pytest.fixture(scope="package", autouse=True)
def limited_augmentation():
    """One augmented view instead of four, since each costs an encoder pass."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fitting, "_AUGMENTED_VIEW_BUDGET", 1)
        yield


@pytest.fixture(scope="package")
def sample_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("samples")


@pytest.fixture(scope="package")
def shape_detector(pipeline, sample_directory, limited_augmentation):
    """A checkpoint for discs and squares, from one image in which the triangles are background."""
    return fitting.fit_detector(pipeline, [create_labeled_image(0)], sample_directory)

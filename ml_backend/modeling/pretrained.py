"""Pretrained checkpoints on the Hugging Face Hub, pinned by revision and SHA-256."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ml_backend.errors import WeightsError

# Input ranges of the image encoders' linear layers, for int8 quantization. Written by `training.calibration`.
ENCODER_RANGES_PATH = Path(__file__).parent / "weights" / "encoder_ranges.safetensors"
DINOV2_RANGES_PATH = ENCODER_RANGES_PATH.with_name("dinov2_ranges.safetensors")

# Held while a process-wide library setting is overridden, so that concurrent callers restore the original value.
_library_settings_lock = threading.RLock()


@dataclass(frozen=True)
class PretrainedCheckpoint:
    repository: str
    revision: str
    sha256: str  # of model.safetensors

    def find_cached_file(self, filename: str) -> Path | None:
        """Return the local path of a checkpoint file, or None if it has not been downloaded."""
        from huggingface_hub import try_to_load_from_cache

        cached_path = try_to_load_from_cache(self.repository, filename, revision=self.revision)
        return Path(cached_path) if isinstance(cached_path, str) else None

    def download_file(self, filename: str) -> Path:
        """Return the local path of a checkpoint file. No request is made if the file is cached."""
        from huggingface_hub import constants, hf_hub_download

        if cached_path := self.find_cached_file(filename):
            return cached_path
        try:
            with _library_settings_lock, patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True):
                return Path(hf_hub_download(self.repository, filename, revision=self.revision))
        except Exception as error:
            raise WeightsError(
                f"{filename} of {self.repository} is not in {constants.HF_HUB_CACHE} and could not be "
                f"downloaded ({_describe_root_cause(error)}). Start once with access to huggingface.co, "
                "or copy that directory from a machine that has the file."
            ) from error

    def get_verified_weights(self) -> Path:
        """Return the local path of model.safetensors, after checking its SHA-256."""
        path = self.download_file("model.safetensors")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise WeightsError(
                    f"{path.resolve()} is corrupt: its SHA-256 is not {self.sha256}. Delete it to download it again."
                )
        return path

    def get_verified_directory(self) -> Path:
        """Return a directory with config.json and the verified weights, to pass to `from_pretrained`."""
        self.download_file("config.json")
        return self.get_verified_weights().parent

    def load_sam(self, image_size: int = 1024) -> Any:
        """Load a `transformers.Sam2Model` for square inputs of `image_size` pixels."""
        from transformers import Sam2Config, Sam2Model

        directory = self.get_verified_directory()
        with silence_transformers():
            config: Any = Sam2Config.from_pretrained(directory)
            config.prompt_encoder_config.image_size = image_size
            return Sam2Model.from_pretrained(directory, config=config).eval()


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Temporarily disable the warnings and progress bars of transformers.

    Checkpoints contain unused tensors, such as SAM's video model, and `from_pretrained` warns about each one.
    """
    from transformers.utils import logging

    with _library_settings_lock:
        previous_verbosity = logging.get_verbosity()
        previous_hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(previous_verbosity)
            logging.set_tqdm_hook(previous_hook)


def _describe_root_cause(error: BaseException) -> str:
    """Describe a failed download without the exception's message, which can contain a signed URL or a response body."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    cause = error.__cause__ or error.__context__
    return _describe_root_cause(cause) if cause else type(error).__name__


SAM_TINY = PretrainedCheckpoint(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
)
SAM_LARGE = PretrainedCheckpoint(
    "facebook/sam2.1-hiera-large",
    "665f8e2ad61cf5f53d65644ff27c8ee525124610",
    "dc407dce21301fd94abb395c5099b4f2c455fdc8a8f261ac3d0ea6d4cd197230",
)
DINOV2 = PretrainedCheckpoint(
    "facebook/dinov2-with-registers-small",
    "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
)

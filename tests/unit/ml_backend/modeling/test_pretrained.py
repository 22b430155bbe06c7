import errno

import httpx
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from transformers.utils import logging as transformers_logging

from ml_backend.errors import WeightsError
from ml_backend.modeling.pretrained import PretrainedCheckpoint, silence_transformers

CHECKPOINT = PretrainedCheckpoint("example/uncached", "0" * 40, "0" * 64)
SIGNED_URL = "https://storage.example/weights?signature=secret"


def test_download_file_disables_telemetry_only_during_download(monkeypatch):
    observed_values = []

    def download(*args, **kwargs):
        observed_values.append(constants.HF_HUB_DISABLE_TELEMETRY)
        return "config.json"

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    CHECKPOINT.download_file("config.json")
    assert observed_values == [True]
    assert constants.HF_HUB_DISABLE_TELEMETRY is False


@pytest.mark.parametrize(
    ("cause", "expected_message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device"),
        (httpx.HTTPStatusError(SIGNED_URL, request=None, response=httpx.Response(403)), "HTTP 403"),
        (httpx.ConnectTimeout(SIGNED_URL), "ConnectTimeout"),
        (OfflineModeIsEnabled(SIGNED_URL), "OfflineModeIsEnabled"),
    ],
)
def test_download_file_reports_root_cause_without_url(monkeypatch, cause, expected_message):
    def download(*args, **kwargs):
        raise LocalEntryNotFoundError(SIGNED_URL) from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(WeightsError, match=expected_message) as error_info:
        CHECKPOINT.download_file("config.json")
    assert "secret" not in str(error_info.value)


def test_silence_transformers_restores_verbosity():
    expected_verbosity = transformers_logging.get_verbosity()
    with silence_transformers():
        assert transformers_logging.get_verbosity() == transformers_logging.ERROR
    assert transformers_logging.get_verbosity() == expected_verbosity


def test_silence_transformers_restores_progress_bars():
    with silence_transformers():
        assert isinstance(transformers_logging.tqdm([]), transformers_logging.EmptyTqdm)
    assert not isinstance(transformers_logging.tqdm([]), transformers_logging.EmptyTqdm)

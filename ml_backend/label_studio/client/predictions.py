"""Writing predictions through the Label Studio API."""

from http import HTTPStatus
from typing import Any

from ml_backend.errors import InputError
from ml_backend.label_studio.client.session import HttpStatusError, LabelStudioClient, is_api_response

_MAX_REASON_LENGTH = 400


def save_prediction(client: LabelStudioClient, fields: dict[str, Any], prediction_id: int | None = None) -> None:
    """Create a prediction from `fields`, or update those fields of the prediction `prediction_id`.

    The bulk route `import/predictions` is not used: each call recounts all tasks of the project, and it can skip an
    invalid prediction without an error.

    Raises:
        InputError: Label Studio rejected the prediction, or its task was deleted.
    """
    method, path = ("PATCH", f"api/predictions/{prediction_id}/") if prediction_id else ("POST", "api/predictions/")
    try:
        client.request_json(method, path, json=fields)
    except HttpStatusError as error:
        response = error.response
        if response.status_code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND) or not is_api_response(response):
            raise
        body = response.json()
        reason = body.get("validation_errors") or body.get("detail") if isinstance(body, dict) else body
        raise InputError(f"Label Studio rejected the prediction: {str(reason)[:_MAX_REASON_LENGTH]}") from None

"""Validation of JSON request bodies."""

from typing import TypeVar

from flask import request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import RequestEntityTooLarge

from ml_backend.errors import InputError, format_validation_error

BodyT = TypeVar("BodyT", bound=BaseModel)


def parse_request_body(schema: type[BodyT]) -> BodyT:
    content = request.get_data()
    if request.content_length is None and len(content) == request.max_content_length:
        raise RequestEntityTooLarge  # Werkzeug truncates a chunked body at the limit without raising.
    try:
        return schema.model_validate_json(content)
    except ValidationError as error:
        raise InputError(f"The request body is malformed. {format_validation_error(error)}.") from None

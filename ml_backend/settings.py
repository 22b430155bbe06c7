"""Settings from environment variables. Those shared with the official ML backend have the same names."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from ml_backend.errors import InputError, format_validation_error
from ml_backend.formats.images import MAX_PIXELS
from ml_backend.polygons.postprocess import PolygonOptions

MEGABYTE = 1 << 20
_CASE_INSENSITIVE_FIELDS = (
    "device",
    "fourclick_parts",
    "fourclick_lone_keypoint",
    "fourclick_cvat_reply",
    "fourclick_quality",
)
Quality = Literal["auto", "fast", "high"]


def parse_base_url(url: str) -> str:
    """Validate an http(s) URL without query, fragment or credentials, and strip its trailing slashes."""
    url = url.strip()
    # A value that runs into the next line of an environment file may contain a secret, which urlsplit's errors quote.
    if not url.isprintable():
        raise ValueError("it must be one line, with no control characters")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must start with http:// or https:// and a host, as in http://localhost:8080")
    if parts.query or parts.fragment or parts.username:
        raise ValueError("it must be a base URL, with no query, fragment or credentials")
    return url.rstrip("/")


def _parse_api_token(value: Any) -> str:
    token = str(value).strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise ValueError("it must be the token alone, as Label Studio shows it under Account & Settings")
    return token


class Settings(BaseSettings):
    """Each field is read from the environment variable of the same name in upper case."""

    model_config = SettingsConfigDict(env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    label_studio_url: Annotated[str, AfterValidator(parse_base_url)] | None = None
    label_studio_api_key: Annotated[SecretStr, BeforeValidator(_parse_api_token)] | None = None
    basic_auth_user: str | None = None
    basic_auth_pass: SecretStr | None = None
    model_dir: Path | None = None
    device: str = "auto"
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(str.upper)] = "INFO"

    fourclick_quality: Quality = "auto"
    fourclick_detail: float = Field(1.0, ge=0.1, le=10)
    fourclick_parts: Literal["ring", "linked"] = "ring"
    fourclick_lone_keypoint: Literal["inside", "extreme"] = "inside"
    fourclick_train_every: int = Field(20, ge=0)
    fourclick_train_minutes: float = Field(10, ge=0.5)
    fourclick_group_field: str | None = None
    fourclick_refresh_tasks: int = Field(500, ge=1)
    fourclick_cvat_reply: Literal["auto", "shapes", "mask"] = "auto"
    fourclick_max_body_mb: float = Field(32, gt=0)
    fourclick_max_download_mb: float = Field(256, gt=0)
    fourclick_download_seconds: float = Field(30, gt=0, le=86_400)
    fourclick_max_pixels: int = Field(MAX_PIXELS, gt=0)
    fourclick_image_cache_mb: int = Field(512, ge=0)
    fourclick_feature_cache_mb: int = Field(512, ge=16)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: ValidationInfo) -> Any:
        """Strip whitespace (from CRLF environment files), and reject quotes (`docker run --env-file` keeps them)."""
        if not isinstance(value, str):
            return value
        is_credential = str(info.field_name).startswith("basic_auth")
        value = value.strip("\r\n" if is_credential else None)
        if not value:
            raise PydanticUseDefault
        if not is_credential and value[0] == value[-1] in "\"'":
            raise ValueError("it must not be enclosed in quotes")
        return value.lower() if info.field_name in _CASE_INSENSITIVE_FIELDS else value

    @property
    def polygon_options(self) -> PolygonOptions:
        return PolygonOptions(self.fourclick_detail, self.fourclick_parts == "ring")

    @property
    def store_directory(self) -> Path:
        return (self.model_dir or user_data_path("fourclick") / "models").expanduser().resolve()

    @property
    def base_model_directory(self) -> Path | None:
        """The model in MODEL_DIR, if any. It replaces the default model for projects without an active version."""
        return self.store_directory if (self.store_directory / "model.json").exists() else None

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables, secrets included, that reproduce these settings in a subprocess."""
        values = {name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in self}
        return {name.upper(): "" if value is None else str(value) for name, value in values.items()}

    @property
    def credentials(self) -> tuple[str, str] | None:
        if self.basic_auth_user and self.basic_auth_pass:
            return self.basic_auth_user, self.basic_auth_pass.get_secret_value()
        return None


def read_settings(**overrides: Any) -> Settings:
    """Read the settings from the environment. Each override that is not None takes precedence."""
    try:
        settings = Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        field_name, _, reason = format_validation_error(error).partition(": ")
        raise InputError(f"{field_name.upper()} is invalid: {reason}.") from None
    if (settings.basic_auth_user is None) != (settings.basic_auth_pass is None):
        raise InputError("Set both BASIC_AUTH_USER and BASIC_AUTH_PASS, or neither.")
    return settings

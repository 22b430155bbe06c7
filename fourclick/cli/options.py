"""Options and logging setup that several commands share."""

import logging
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

START_TIME = time.monotonic()
MAX_PORT = 65535

DATASET_ARGUMENT = Argument(
    metavar="DATASET",
    help="A COCO directory, file or zip, a Label Studio JSON export, or a directory of images with GeoJSON files.",
)
ModelOption = Annotated[
    Path | None,
    Option("--model", metavar="DIR", help="A model directory written by `train`. Default: the default model."),
]
ImagesOption = Annotated[
    Path | None, Option("--images", metavar="DIR", help="The image directory, if it is not beside the annotations.")
]
LabelStudioUrlOption = Annotated[
    str | None, Option("--url", metavar="URL", help="Label Studio's URL. Default: LABEL_STUDIO_URL.")
]
ProjectOption = Annotated[int | None, Option("--project", min=1, metavar="ID", help="A Label Studio project ID.")]
BackendUrlOption = Annotated[
    str, Option("--backend-url", metavar="URL", help="The backend's URL, as seen from the calling server.")
]


def configure_logging(level: str, log_format: str) -> None:
    """Set `level` on fourclick's loggers. Libraries stay at WARNING, because httpx logs presigned URLs at INFO."""
    logging.basicConfig(format=log_format, force=True)
    for package_name in ("fourclick", "training", "ml_backend"):
        logging.getLogger(package_name).setLevel(level)

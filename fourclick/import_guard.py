"""Detection of a name collision on the top-level package `training`, which SAM 2 also installs."""

import importlib.util
from pathlib import Path

from ml_backend.errors import InputError


def check_training_package() -> None:
    """Check, without importing it, that `training` resolves to the package that is installed beside `fourclick`.

    Raises:
        InputError: If another module named `training` comes first on `sys.path`, or there is none.
    """
    expected_path = Path(__file__).resolve().parents[1] / "training" / "__init__.py"
    spec = importlib.util.find_spec("training")
    actual_path = Path(spec.origin).resolve() if spec and spec.origin else None
    if actual_path != expected_path:
        raise InputError(
            f"`import training` must resolve to {expected_path}, got {actual_path or 'no such file'}. "
            "SAM 2 installs a package of the same name. Remove the other one from PYTHONPATH, or install "
            "fourclick in a separate environment with `uv tool install`."
        )

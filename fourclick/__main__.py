"""Entry point of `python -m fourclick`."""

import sys
from pathlib import Path

# `python -m` prepends the working directory to sys.path. A `training` module there, as in a SAM 2 checkout, would
# shadow fourclick's package of that name.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from fourclick.cli import main

main()

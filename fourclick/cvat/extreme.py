"""For `cvat-cli --function-module fourclick.cvat.extreme`."""

from functools import partial

from fourclick.cvat.sdk import Interactor

create = partial(Interactor, "extreme")

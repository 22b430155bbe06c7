"""Entry point for `cvat-cli --function-module fourclick.cvat.points`."""

from functools import partial

from fourclick.cvat.functions import InteractionFunction

create = partial(InteractionFunction, "points")

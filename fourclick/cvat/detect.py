"""Entry point for `cvat-cli --function-module fourclick.cvat.detect`."""

from fourclick.cvat.functions import DetectionFunction

create = DetectionFunction

"""Functions for CVAT: Nuclio forwarders, and auto-annotation functions for `cvat-sdk`."""

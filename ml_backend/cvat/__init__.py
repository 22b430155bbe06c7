"""Conversion between CVAT's protocol and the backend's data types."""

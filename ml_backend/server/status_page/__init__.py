"""Template and data of the status page."""

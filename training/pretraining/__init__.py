"""Training of the default model for both input sizes."""

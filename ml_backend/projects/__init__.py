"""Per-project state under MODEL_DIR: model versions, the job queue and the job runner."""

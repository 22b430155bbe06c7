"""Continuous learning: updates a project's few-shot detector from each finished task. It does not import torch."""

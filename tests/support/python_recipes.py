"""The code blocks of docs/python.md."""

import re
from pathlib import Path

RECIPES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)
TRAINING_RECIPE = next(recipe for recipe in RECIPES if "train_model" in recipe)
SUPERVISION_RECIPE = next(recipe for recipe in RECIPES if "to_supervision" in recipe)

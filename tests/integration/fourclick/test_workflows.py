import csv
import inspect
import os
import subprocess
import sys

import pytest

import fourclick
from fourclick.workflows import _format_class_list
from tests.support.invalid_arguments import INVALID_VALUES

FUNCTIONS = [fourclick.read_dataset, fourclick.write_dataset, fourclick.preannotate_images, fourclick.train_model]
PATH_PARAMETERS = ("output_directory", "output_path", "model")


@pytest.mark.parametrize(
    ("function", "name"),
    [(function, name) for function in FUNCTIONS for name in inspect.signature(function).parameters],
)
def test_function_raises_fourclick_error_for_each_invalid_argument(notched_disc_dataset, tmp_path, function, name):
    parameter_names = list(inspect.signature(function).parameters)
    arguments = {parameter_names[0]: notched_disc_dataset}
    if function is not fourclick.read_dataset:
        arguments[parameter_names[1]] = tmp_path / "output"
    for value in INVALID_VALUES:
        if not (name in PATH_PARAMETERS and isinstance(value, str) and value == "text"):  # a valid relative path
            with pytest.raises(fourclick.FourclickError):
                function(**arguments | {name: value})


def test_format_class_list_keeps_commas_and_quotes():
    assert next(csv.reader([_format_class_list(["a,b", '5" nail'])])) == ["a,b", '5" nail']


def test_read_dataset_rejects_other_training_package(tmp_path):
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "__init__.py").write_text("raise SystemExit('The other package was imported.')")
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-c", "import fourclick; fourclick.read_dataset('.')"]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": python_path}, capture_output=True)
    assert b"InputError: `import training` must resolve to" in process.stderr

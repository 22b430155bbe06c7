import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

import fourclick
from fourclick.cli import app
from tests.support.in_process_cli import invoke_cli


def list_command_paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_paths(subcommand, (*path, name))


def test_version_flag_prints_package_version():
    pyproject = tomllib.loads((Path(fourclick.__file__).parents[1] / "pyproject.toml").read_text())
    assert invoke_cli("--version") == (0, f"fourclick {pyproject['project']['version']}\n")


@pytest.mark.parametrize("command_path", list(list_command_paths(get_command(app))), ids=" ".join)
def test_short_help_flag_prints_usage(command_path):
    exit_code, output = invoke_cli(*command_path, "-h")
    assert exit_code == 0
    assert output.startswith(" ".join(["Usage: fourclick", *command_path]))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["segment", "a.png", "--positive", "1;1"], "--positive: expected 2 comma-separated numbers, got '1;1'"),
        (["segment", "a.png", "--box", "1,1"], "--box: expected 4 comma-separated numbers, got '1,1'"),
        (["connect"], "exactly one of --classes"),
        (["connect", "--classes", "Cat", "--project", 1], "exactly one of --classes"),
    ],
)
def test_command_rejects_invalid_arguments(arguments, expected_message):
    exit_code, output = invoke_cli(*arguments)
    assert exit_code == 2
    assert expected_message in output

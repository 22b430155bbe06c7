from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from fourclick.cli.help_format import SectionedHelpCommand


@pytest.fixture
def help_text():
    app = typer.Typer(rich_markup_mode=None, add_completion=False)

    @app.command(cls=SectionedHelpCommand)
    def train(
        dataset: Annotated[str, typer.Argument(help="A path.")],
        steps: Annotated[int, typer.Option(rich_help_panel="Schedule")] = 1,
        images: Annotated[str, typer.Option(rich_help_panel="Data", help="Needs fourclick[ray].")] = "",
        minutes: Annotated[int, typer.Option(rich_help_panel="Schedule")] = 1,
    ):
        pass

    return CliRunner().invoke(app, ["--help"]).output


def test_format_options_groups_options_in_order_of_first_use(help_text):
    first_words = [line.split()[0] for line in help_text.partition("Options:")[2].splitlines() if line]
    assert first_words == ["--help", "Schedule:", "--steps", "--minutes", "Data:", "--images"]


def test_format_options_keeps_brackets(help_text):
    assert "fourclick[ray]" in help_text

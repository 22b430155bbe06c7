"""Plain-text `--help` with options in sections."""

from typing import Any

from typer.core import TyperCommand


class SectionedHelpCommand(TyperCommand):
    """Lists each option under its `rich_help_panel`.

    Typer does that only in its Rich mode, which interprets brackets in help texts as markup and wraps error messages
    in boxes.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default_title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

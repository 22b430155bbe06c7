"""The command-line interface. Each command imports its dependencies when it runs, so that `--help` is fast."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fourclick.cli import models, script
from fourclick.cli.datasets import convert_command, export_command, import_command
from fourclick.cli.help_format import SectionedHelpCommand
from fourclick.cli.integrations import adapter_command, connect_command, cvat_command, doctor_command
from fourclick.cli.options import configure_logging
from fourclick.cli.predict import preannotate_command, segment_command
from fourclick.cli.serve import demo_command, serve_command
from fourclick.cli.train import evaluate_command, train_command
from fourclick.import_guard import check_training_package
from ml_backend.errors import FourclickError
from ml_backend.utils.cpu_limit import apply_thread_limit

_SIGNAL_EXIT_CODE_BASE = 128
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo_command,
    "serve": serve_command,
    "connect": connect_command,
    "doctor": doctor_command,
    "cvat": cvat_command,
    "adapter": adapter_command,
    "segment": segment_command,
    "preannotate": preannotate_command,
}
_TRAINING_COMMANDS: dict[str, Callable[..., None]] = {
    "import": import_command,
    "export": export_command,
    "convert": convert_command,
    "train": train_command,
    "evaluate": evaluate_command,
}


class _TrainingCommand(SectionedHelpCommand):
    """A command that imports the `training` package."""

    def invoke(self, ctx: Any) -> Any:
        check_training_package()
        return super().invoke(ctx)


app = typer.Typer(
    help="Four clicks in, an editable polygon out: an ML backend for Label Studio.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in _COMMANDS.items():
    app.command(name, cls=SectionedHelpCommand)(command)
for name, command in _TRAINING_COMMANDS.items():
    app.command(name, cls=_TrainingCommand)(command)
app.add_typer(script.app, name="script")
app.add_typer(models.app, name="models")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fourclick {version('fourclick')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _handle_sigterm(signal_number: int, _frame: object) -> None:
    """Raise SystemExit, so that `finally` blocks remove partial files as they do on KeyboardInterrupt."""
    signal.signal(signal_number, signal.SIG_DFL)  # A second SIGTERM terminates the process immediately.
    os.write(2, b"Stopped by SIGTERM.\n")
    sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number)


def main() -> None:
    """Run the CLI, and report expected errors without a traceback."""
    apply_thread_limit()
    configure_logging("INFO", "%(message)s")
    signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        app(prog_name="fourclick")
    except FourclickError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        filename_suffix = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{filename_suffix}")

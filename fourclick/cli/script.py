"""The `script` commands, which print, install and uninstall the editor script."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fourclick.cli.options import LabelStudioUrlOption

app = typer.Typer(rich_markup_mode=None, subcommand_metavar="[COMMAND]")

LabelStudioPathArgument = Annotated[
    Path | None,
    Argument(
        metavar="LABEL_STUDIO",
        help="The label-studio executable, its Python or its virtual environment. Default: label-studio on PATH.",
        show_default=False,
    ),
]
DirectoryOption = Annotated[
    Path | None,
    Option(
        "--directory",
        metavar="DIR",
        file_okay=False,
        help="Use this directory on Label Studio's PYTHONPATH instead (for Docker).",
    ),
]


@app.callback(invoke_without_command=True)
def script_command(context: typer.Context, label_studio_url: LabelStudioUrlOption = None) -> None:
    """Print, install or uninstall the editor script.

    Without a subcommand, print it for a user script manager or a proxy.
    """
    if context.invoked_subcommand is None:
        from ml_backend.label_studio.editor_script import build_editor_script
        from ml_backend.settings import read_settings

        settings = read_settings(label_studio_url=label_studio_url)
        print(build_editor_script(settings.label_studio_url or "http://localhost:8080"), end="")


@app.command("install")
def install_command(label_studio_path: LabelStudioPathArgument = None, directory: DirectoryOption = None) -> None:
    """Add the script to a self-hosted Label Studio, for all users."""
    from fourclick.label_studio import script_installer

    target_directory, startup_filename = _resolve_target(label_studio_path, directory)
    requires_restart = script_installer.install_script(target_directory, startup_filename)
    script_installer.record_installation(target_directory)
    print(f"The editor script in {target_directory} is up to date.")
    if not requires_restart:
        print("Reload the editor to use it. `fourclick doctor` checks that it is active.")
    elif directory:
        print("Restart Label Studio with that directory in PYTHONPATH, and run `fourclick doctor`.")
    else:
        print("Restart Label Studio, and run `fourclick doctor`.")


@app.command("uninstall")
def uninstall_command(label_studio_path: LabelStudioPathArgument = None, directory: DirectoryOption = None) -> None:
    """Remove the installed script. Label Studio needs no restart."""
    from fourclick.label_studio.script_installer import uninstall_script

    target_directory, _ = _resolve_target(label_studio_path, directory)
    if uninstall_script(target_directory):
        print(f"Removed the editor script from {target_directory}.")
    else:
        print(f"The editor script is not installed in {target_directory}.")


def _resolve_target(label_studio_path: Path | None, directory: Path | None) -> tuple[Path, str]:
    """Return the installation directory, and the name of the startup file that Python runs from it."""
    from fourclick.label_studio import script_installer

    if directory is None:
        return script_installer.find_site_packages(label_studio_path), script_installer.SITE_PACKAGES_STARTUP_FILENAME
    if label_studio_path is not None:
        raise typer.BadParameter("Pass either LABEL_STUDIO or --directory, not both.")
    return directory.absolute(), script_installer.PYTHONPATH_STARTUP_FILENAME

"""The `demo` and `serve` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fourclick.cli.options import MAX_PORT, ModelOption, configure_logging


def demo_command(
    label_studio_port: Annotated[int, Option("--port", min=1, max=MAX_PORT, help="Label Studio's port.")] = 8080,
    backend_port: Annotated[int, Option("--backend-port", min=1, max=MAX_PORT, help="The backend's port.")] = 9090,
    data_directory: Annotated[
        Path | None, Option("--folder", metavar="DIR", help="The directory for the database, models and logs.")
    ] = None,
    with_script: Annotated[
        bool, Option("--editor-script/--no-editor-script", help="Inject the editor script into Label Studio's pages.")
    ] = True,
    install_only: Annotated[bool, Option("--install-only", help="Install Label Studio and exit.")] = False,
) -> None:
    """Start Label Studio and the backend with a sample project."""
    from fourclick.demo.environment import install_label_studio
    from fourclick.demo.run import run_demo

    if install_only:
        install_label_studio()
    else:
        run_demo(data_directory, label_studio_port, backend_port, with_script)


def serve_command(
    host: Annotated[
        str,
        Option("--host", help="The bind address. Any but loopback requires BASIC_AUTH_USER and BASIC_AUTH_PASS."),
    ] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=1, max=MAX_PORT, help="The backend's port.")] = 9090,
    model_directory: ModelOption = None,
) -> None:
    """Run the backend."""
    from fourclick.label_studio.script_installer import refresh_installations
    from ml_backend.server.gunicorn_app import run_server
    from ml_backend.settings import read_settings

    settings = read_settings()
    configure_logging(settings.log_level, "%(asctime)s %(levelname)s %(message)s")
    refresh_installations()
    run_server(settings, host, port, model_directory)

"""The CLI without a subprocess."""

from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.errors import FourclickError


def invoke_cli(*arguments, stdin="", **environment):
    """Return the exit code, and the output with the error message that `main` would print."""
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, env=environment, prog_name="fourclick")
    if isinstance(result.exception, FourclickError):
        return result.exit_code, f"{result.output}Error: {result.exception}\n"
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, result.output

"""The command-line interface. Exit status 1 always means a failing verdict; other errors give 2."""

import gc
import io
import sys
import traceback
from typing import Any

import click

from opparity.cli import artifacts, check, explain, scan, stored_results
from opparity.core.errors import OpparityError


class _CommandError(click.ClickException):
    exit_code = 2


class _CommandGroup(click.Group):
    """A command group that turns errors and Ctrl-C into exit status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Case ids may be non-ASCII.
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, BrokenPipeError:
            raise
        except (OpparityError, OSError) as error:
            raise _CommandError(str(error)) from error
        except KeyboardInterrupt:
            raise _CommandError("interrupted") from None
        except Exception as error:
            raise _CommandError(f"internal error in opparity:\n{traceback.format_exc()}") from error


@click.group(
    cls=_CommandGroup,
    commands=[
        check.list_cases,
        check.check,
        scan.scan,
        artifacts.export,
        artifacts.run,
        explain.explain,
        stored_results.accept,
        stored_results.diff,
        stored_results.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="opparity")
def main() -> None:
    """Check that PyTorch ops and models give the same results after export to ONNX.

    Exit status: 0 if nothing failed (with a baseline, if nothing regressed), 1 if something did,
    and 2 if the command could not complete.
    """
    # Results are many small acyclic objects, so frequent garbage collection only wastes time.
    gc.set_threshold(200_000)

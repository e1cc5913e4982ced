"""The `lcsdk` command. Results go to standard output, and everything else to standard error."""

import gc
import importlib
import io
import logging
import os
import sys
import warnings
from contextlib import suppress
from typing import Any

import click

from lcsdk._version import __version__
from lcsdk.errors import Error, SettingError
from lcsdk.terminal import escape_control_characters

# Each is the function of its own name in the module of that name, imported only when it runs.
_COMMANDS = [
    "predict",
    "watch",
    "train",
    "cluster",
    "calibrate",
    "evaluate",
    "info",
    "build",
    "export",
    "bench",
    "doctor",
]


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # NumPy's idle BLAS threads otherwise spin for 0.1 s, on the cores that the engine needs.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
        # Imports create many objects and no garbage. Unless they are frozen, the collector
        # traverses them during startup and again at exit, which is a tenth of a short run.
        gc.disable()
        try:
            module = importlib.import_module(f"lcsdk.cli.{cmd_name}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(
                "Error: " + "\n".join(map(escape_control_characters, str(error).split("\n"))),
                err=True,
            )
            ctx.exit(2 if isinstance(error, SettingError) else 1)
        except KeyboardInterrupt:
            ctx.exit(130)
        except ImportError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # while a native module loaded
                ctx.exit(130)
            raise
        except BrokenPipeError:
            raise  # click exits without a message
        except OSError as error:
            click.echo(f"Error: {escape_control_characters(str(error))}", err=True)
            with suppress(OSError):  # it may be what failed, and would fail again at exit
                sys.stdout.close()
            ctx.exit(1)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lcsdk")
def main() -> None:
    """Let an image classifier say "I don't know"."""
    if sys.stdout is None:
        raise Error("standard output is closed. To discard it, send it to /dev/null")
    log = logging.getLogger("lcsdk")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    # lcsdk has a pixel limit of its own, with a clearer message.
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

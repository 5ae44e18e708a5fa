"""The commands and their flags."""

import json
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from ..errors import KernelyardError, SettingsError

if TYPE_CHECKING:
    from ...containers.container import Container
    from .output import Report

Command = Callable[..., Any]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KernelyardError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelyard")
def main() -> None:
    """A federated-learning and parameter server.

    CONFIG is a YAML file or a preset's name, such as `digits`. Later ones go over earlier ones.
    """


def configured(required: bool = True) -> Callable[[Command], Command]:
    """Turns CONFIG and --set into the command's first argument, a checked container."""

    def decorate(command: Command) -> Command:
        @click.argument("config", nargs=-1, required=required, type=click.Path())
        @click.option(
            "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="As in rounds.clients=20."
        )
        @wraps(command)
        def with_container(config: tuple[str, ...], assignments: tuple[str, ...], **flags: Any) -> Any:
            from ...containers.container import build_container, load_settings

            return command(build_container(load_settings(*config, set=assignments)), **flags)

        return with_container

    return decorate


def reporting(command: "Callable[..., Report]") -> Command:
    """Prints the command's report, for people or as JSON."""

    @click.option("--json", "as_json", is_flag=True, help="Put only JSON on standard output.")
    @wraps(command)
    def with_report(as_json: bool, **flags: Any) -> None:
        from .output import console, only_stderr

        if not as_json:
            return console().print(command(**flags).view)
        try:
            with only_stderr():
                data = command(**flags).data
        except KernelyardError as error:
            problems = (
                [vars(problem) for problem in error.problems] if isinstance(error, SettingsError) else []
            )
            click.echo(json.dumps({"error": str(error), "problems": problems}, indent=2))
            raise
        return click.echo(json.dumps(data, indent=2, default=str))

    return with_report


@main.command()
@reporting
@configured()
def run(container: "Container") -> "Report":
    """Train a task with simulated clients."""
    from .run import simulate

    return simulate(container)


@main.command()
@reporting
@configured()
def check(container: "Container") -> "Report":
    """Validate the settings, and report every mistake."""
    from .check import verdict

    return verdict(container)


@main.command("list")
@reporting
@configured(required=False)
def list_(container: "Container") -> "Report":
    """Show every family's implementations and their options."""
    from .listing import listing

    return listing(container)


@main.command()
@reporting
@configured()
def explain(container: "Container") -> "Report":
    """Show which kernels each tensor gets, and why."""
    from .explain import explanation

    return explanation(container)

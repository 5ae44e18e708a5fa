"""The commands and their flags."""

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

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
    A .safetensors file among them sets job.model.
    """


def _configs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from ...config.loading import PRESETS

    presets = [CompletionItem(name) for name in PRESETS if typed and name.startswith(typed)]
    return presets if presets and not any(Path().glob(f"{typed}*")) else [CompletionItem(typed, type="file")]


def _keys(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from ...config.options import keys_at
    from ...config.settings import Settings

    section, dot, _ = typed.rpartition(".")
    keys = (section + dot + key for key in keys_at(Settings, tuple(section.split("."))))
    return [key for key in keys if key.startswith(typed)]


def configured(required: bool = True) -> Callable[[Command], Command]:
    """Turns CONFIG and --set into the command's first argument, a checked container."""

    def decorate(command: Command) -> Command:
        @click.argument("config", nargs=-1, required=required, shell_complete=_configs)
        @click.option(
            "--set",
            "assignments",
            multiple=True,
            metavar="KEY=VALUE",
            shell_complete=_keys,
            help="As in rounds.clients=20.",
        )
        @wraps(command)
        def with_container(config: tuple[str, ...], assignments: tuple[str, ...], **flags: Any) -> Any:
            from ...containers.container import build_container, load_settings

            files = [name for name in config if not name.endswith(".safetensors")]
            models = [f"job.model={name}" for name in config if name not in files]
            return command(build_container(load_settings(*files, set=[*models, *assignments])), **flags)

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
@click.option("--resolved", is_flag=True, help="Show every final value and where it came from.")
def check(container: "Container", resolved: bool) -> "Report":
    """Validate the settings, and report every mistake."""
    from .check import verdict

    return verdict(container, resolved)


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


@main.command()
@reporting
@configured(required=False)
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart in place of the tree.")
def graph(container: "Container", mermaid: bool) -> "Report":
    """Draw the providers and what each one needs."""
    from . import graph

    return graph.graph(container, mermaid)


@main.command()
@configured(required=False)
@click.option("--json", is_flag=True, expose_value=False, help="It always is.")
def schema(container: "Container") -> None:
    """Print a JSON Schema, with which editors complete and check settings."""
    from ...containers import inspection

    click.echo(json.dumps(inspection.schema(container), indent=2))


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a starter job, its task and a test."""
    from .starter import write_starter

    click.echo(
        f"Wrote {', '.join(write_starter(folder))}. In {folder}, try `kernelyard run job.yaml` and `pytest`."
    )

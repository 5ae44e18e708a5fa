"""The `kernelyard` command. Each subcommand imports what it needs when it runs, so help is quick."""

from .commands import main
from .operating import COMMANDS

for _command in COMMANDS:
    main.add_command(_command)

__all__ = ["main"]

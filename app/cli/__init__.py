"""The `kernelyard` command. Each subcommand imports what it needs when it runs, so help is quick."""

from . import copying, operating
from .commands import main

for _command in (*operating.COMMANDS, *copying.COMMANDS):
    main.add_command(_command)

__all__ = ["main"]

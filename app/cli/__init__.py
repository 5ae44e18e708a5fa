"""The `kernelyard` command. Each subcommand imports what it needs when it runs, so help is quick."""

from .commands import main

__all__ = ["main"]

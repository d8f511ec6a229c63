"""The command line, with a module for each command."""

from trimtab.cli.dispatch import main

__all__ = ["main"]

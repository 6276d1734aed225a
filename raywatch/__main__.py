"""`python -m raywatch` is the `raywatch` command."""

from raywatch.ui.cli import main

main(prog_name="raywatch")

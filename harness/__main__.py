"""The entry point of `python -m opparity`."""

from opparity.cli import main

main(prog_name="opparity")

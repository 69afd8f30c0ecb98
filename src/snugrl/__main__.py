"""`python -m snugrl` is the `snugrl` command."""

from snugrl.cli.main import main

main()

"""The `ottava` command and the programs behind its subcommands."""

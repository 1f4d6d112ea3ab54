"""The `tensorweld` command: a file for each subcommand, which imports its work only when run."""

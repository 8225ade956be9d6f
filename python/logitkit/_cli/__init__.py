"""The `logitkit` command: one module for each subcommand, and those that read their files."""

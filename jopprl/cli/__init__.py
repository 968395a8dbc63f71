"""The `jopprl` command: its subcommands, its TOML files and its reports."""

"""The `lowerkit` command. Only `main` is imported for `--help`, and it imports nothing that is slow."""

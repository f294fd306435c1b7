"""The `kbvqa` command: argument parsing only."""

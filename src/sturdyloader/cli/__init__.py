"""The command line: `run` and `scan`. It may import every other package, and none imports it."""

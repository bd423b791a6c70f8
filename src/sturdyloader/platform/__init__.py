"""The operating system: descriptors, shared memory, channels, signals and processes."""

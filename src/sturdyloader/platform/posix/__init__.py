"""Linux, and with fewer means macOS and other POSIX systems. It imports only `platform`."""

"""Only `install`, under the path at which release 0.2.1 had it. Nothing here may import this."""

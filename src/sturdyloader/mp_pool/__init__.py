"""`Pool`, which stands in for that of `multiprocessing`."""

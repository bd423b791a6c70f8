"""What all loaders share: delivery, loading without workers, checks, and leaving samples out.

It imports `pool`, `worker` and below.
"""

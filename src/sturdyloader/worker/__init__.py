"""What runs in a worker process. `main` takes tasks, and runs the `job` through a recorder.

It imports `contract` and below, and never `pool`.
"""

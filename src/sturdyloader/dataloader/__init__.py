"""`DataLoader`: `iterators` run in the trainer, and the jobs and batch builders in the workers.

It imports `loading` and below.
"""

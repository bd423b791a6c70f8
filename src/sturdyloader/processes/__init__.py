"""Starting and ending processes: `spawners` in the trainer, the `launcher`, and `fresh` workers.

It imports `transport` and below, and knows nothing of tasks.
"""

"""What the trainer and a worker both know: tasks, messages, names of samples, ways to recover.

It imports `processes` and below.
"""

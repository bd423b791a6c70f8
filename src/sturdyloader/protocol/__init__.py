"""What the trainer and a worker both know: tasks, messages, names of samples, the status page."""

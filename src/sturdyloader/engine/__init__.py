"""The trainer's side of a set of workers. Front ends use `runtime` and `worker_group`."""

"""A worker's loop, and the job that it runs."""

"""How batches and exceptions get from a worker to the trainer."""

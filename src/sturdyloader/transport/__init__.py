"""Getting a batch or an exception from a worker to the trainer: the ring and the codec."""

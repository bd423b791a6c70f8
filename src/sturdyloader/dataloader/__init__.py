"""`DataLoader`. Its iterators run in the trainer, and its jobs in the workers."""

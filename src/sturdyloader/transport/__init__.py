"""How batches and exceptions get from a worker to the trainer: the `ring`, and the `codec`.

`leaves` has each kind of array and tensor. It imports `torch_private`, `platform` and below.
"""

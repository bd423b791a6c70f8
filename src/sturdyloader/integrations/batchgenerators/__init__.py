"""batchgenerators' augmenters.

`augmenters` has the classes, `runs` starts workers and orders their batches, and `augmenter_job` is
what a worker does.
"""

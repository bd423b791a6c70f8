"""The augmenters: public `classes`, their `methods`, `runs` of workers, and a worker's `job`.

It imports `integrations.nnunet`, and `loading` and below.
"""

"""What is known about nnU-Net: its loaders, cases, folders and trainer.

It imports `loading` and below, and never nnU-Net itself.
"""

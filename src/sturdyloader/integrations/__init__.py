"""Other people's libraries: `nnunet`, `batchgenerators`, `monai`, and `install` to patch them.

Each imports only those named before it, and `dataloader` and below. Nothing below knows nnU-Net.
"""

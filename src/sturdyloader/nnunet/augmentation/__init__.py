"""nnU-Net's augmentation, computed faster: the same draws in the same order, by other kernels.

Start at `acceleration`. `pipeline`, `spatial` and `transforms` need numba, so it imports them only
when a loader is accelerated.
"""

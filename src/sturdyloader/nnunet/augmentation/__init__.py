"""nnU-Net's augmentation, computed faster: the same draws in the same order, by other kernels.

`acceleration` is the way in. Only `pipeline` and what it imports need numba.
"""

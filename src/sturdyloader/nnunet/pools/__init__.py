"""`Pool` in the place of nnU-Net's own pools and reading processes."""

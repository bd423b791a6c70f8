"""What is known about nnU-Net. None of it imports nnU-Net."""

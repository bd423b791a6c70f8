"""What decides whether data loading works on this machine."""

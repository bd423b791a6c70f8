"""`sturdyloader doctor` and `sturdyloader stress`. They use only the public names of sturdyloader."""

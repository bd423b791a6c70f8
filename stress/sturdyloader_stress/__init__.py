"""`sturdyloader doctor` and `sturdyloader stress`. They use only sturdyloader's public names."""

"""`sturdyloader doctor` and `sturdyloader stress`.

The scenarios drive loaders only through sturdyloader's public names. Facts about the cluster and
the frame for output come from its own modules, so that both say the same.
"""

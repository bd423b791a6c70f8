"""Pickles name this path, and so does the `sitecustomize` of another environment's `run`."""

from sturdyloader.integrations.install import install as install

"""Loops over arrays, compiled by numba when their module is imported.

They know nothing of transforms. Each takes its limits from the shapes of its own arguments.
numba's cache notices a change only in a kernel's own file, so its helpers are kept there too.
"""

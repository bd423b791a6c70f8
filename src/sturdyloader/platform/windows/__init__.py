"""Windows, which has no fork, no signals, and no shared memory that grows.

It has the modules that `posix` has, and imports only `platform`.
"""

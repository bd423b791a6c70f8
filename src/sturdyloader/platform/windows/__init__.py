"""Windows, which has no fork, no signals, and no shared memory that grows."""

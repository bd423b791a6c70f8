"""The work behind `sturdyloader scan`. It is imported only when that command runs.

`sweep` reads a `factory`'s dataset or `preprocessed` cases, and yields `findings`.
"""

"""Scanning a preprocessed data set. It is imported only when `sturdyloader scan` runs.

`preprocessed` first checks the folder, with `json_files`, `plans` and `inventory`. Workers then
read the `cases`. `installed` has the few questions that only nnU-Net itself can answer.
"""

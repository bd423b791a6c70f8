"""Scanning nnU-Net's data. It is imported only when `sturdyloader scan` runs.

`target` finds the folders. `raw` and `preprocessed` check them and list their cases, the latter
with `json_files`, `plans`, `inventory` and `staleness`. Workers then read the `raw_cases` and
`cases`. `installed` has the few questions that only nnU-Net itself can answer.
"""

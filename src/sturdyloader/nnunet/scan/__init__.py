"""The work behind `sturdyloader scan`. It is imported only when that command runs.

`sweep` reads a `factory`'s dataset or `preprocessed` cases, and yields `findings`.

For nnU-Net, a `survey` first checks the folder: its `description` (dataset.json), `plans`,
`splits`, the `inventory` of cases and a `cascade`'s predictions. Workers then read the `cases`
with their `properties`. `installed` is all that is asked of nnU-Net itself.
"""

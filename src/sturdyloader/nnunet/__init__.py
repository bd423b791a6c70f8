"""All that knows nnU-Net. Only `scan.installed` ever imports nnU-Net itself.

| Topic | Modules |
|---|---|
| Its files | `dataset_files`, `case_files`, `writing`, `progress`, `raw_checks` |
| Its data loaders | `source`, `reader`, `availability` |
| Its trainer and the final validation | `trainer`, `validation`, `left_out` |
| Its worker pools | `pools` |
| Faster augmentation | `augmentation`, `kernels` |
| Faster preprocessing, export and evaluation | `resampling`, `runs_of_labels` |
| Getting into its code | `patches`, `wrappers`, `substitution`, `recognition`, `trials` |
| `sturdyloader scan` | `scan` |
"""

"""All that knows nnU-Net. Only `scan.installed` ever imports nnU-Net itself.

| Topic | Modules |
|---|---|
| Its files | `dataset_files`, `case_files` |
| Its data loaders | `source`, `reader`, `availability` |
| Its trainer and the final validation | `trainer`, `validation`, `left_out` |
| Its worker pools | `pools` |
| Faster augmentation | `augmentation`, `kernels` |
| An export that needs less memory | `resampling` |
| Getting into its code | `patches`, `substitution`, `recognition` |
| `sturdyloader scan` | `scan` |
"""

"""nnU-Net's resampling and export, faster and in less memory, with the same labels.

The export's own functions still run. They get stand-ins that put off the resampling until the
segmentation is asked for.
"""

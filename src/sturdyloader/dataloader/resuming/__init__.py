"""`StatefulDataLoader`. Its workers resume just as replacements do.

`state_format` has all that is stored. It imports the rest of `dataloader`, and below.
"""

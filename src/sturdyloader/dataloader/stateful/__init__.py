"""`StatefulDataLoader`. Its workers resume as replacements do, from what `state_format` has."""

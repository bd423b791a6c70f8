"""`StatefulDataLoader`. Its workers resume just as replacements do."""

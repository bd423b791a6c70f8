"""Checks, the search for the sample that failed them, and leaving it out or replacing it."""

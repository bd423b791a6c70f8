"""Keeping a job within its memory: the gauge, the decisions, and the watch that applies them."""

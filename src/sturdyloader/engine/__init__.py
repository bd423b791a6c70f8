"""The one engine behind every front end: workers, their supervision and their recovery."""

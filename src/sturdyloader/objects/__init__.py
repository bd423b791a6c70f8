"""Looking inside the user's datasets and batches."""

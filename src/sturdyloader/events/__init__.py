"""What happens to a loader: its events, log lines, run log and totals."""

"""Starting, watching and ending the processes that load data."""

"""Starting worker processes: the start methods, the spawners and the launcher."""

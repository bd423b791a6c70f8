"""Inside a worker: recording what a replacement needs, and bringing it to the same place."""

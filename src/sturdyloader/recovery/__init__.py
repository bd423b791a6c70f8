"""Recording what a replacement needs, and bringing a new copy of a source to the same place."""

"""Random generators: their states, finding those that a dataset owns, and noticing a draw."""

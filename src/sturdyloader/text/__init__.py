"""Text for people: the logger, quantities, exceptions in one line, and what is private."""

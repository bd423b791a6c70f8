"""The work behind `sturdyloader scan`. It is imported only when that command runs."""

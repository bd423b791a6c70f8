"""The work behind `sturdyloader scan`, imported only when that command runs."""

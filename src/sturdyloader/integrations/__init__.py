"""Other people's libraries on supervised workers, and `install()`, which patches them.

A library's module imports that library, so it is imported only once the program uses the library.
"""

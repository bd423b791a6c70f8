"""Under `install()`: loaders that build torch's iterator themselves, or bring a subclass of it.

`choice` tells them apart. It imports a library's module here only when that library is in use.
`accelerate` works without `install()`.
"""

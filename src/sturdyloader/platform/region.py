"""What the mappings of all systems have in common."""

from typing import Any


class Region:
    """A segment in this process's address space, for as long as this object lives."""

    address = 0
    size = 0

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }

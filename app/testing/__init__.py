"""The test kit.

`__init__.pyi` lists its names. They load lazily, because pytest imports this package at every start.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

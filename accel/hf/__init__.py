"""Helpers for transformers and datasets, which are imported only when a name that needs them is used."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

"""Masks, batches and packing for language models. No rank waits for another, except in ``get_batch`` with a group."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

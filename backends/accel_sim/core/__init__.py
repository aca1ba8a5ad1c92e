"""The simulator itself. It names no vendor: each one is a ``Vendor`` (vendor.py) that discovery.py finds."""

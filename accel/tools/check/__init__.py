"""``accel check``: finding, and rewriting, code that is tied to one vendor. Nothing here imports torch.

The way a file travels:

1. ``command`` picks the files (``discovery``) and their codes (``settings``).
2. ``tree`` parses and indexes each ``source``.
3. ``analysis`` runs the ``rules``, applies ``suppression`` comments, and asks ``safety`` which fixes may be made.
4. ``fixing`` has ``rewrite`` apply those, and ``output`` prints what is left.

Rules learn about the code from ``usage``, ``values``, ``guards`` and ``device_strings``, and about the installed
backends from ``vendors`` and ``limits``. To add a rule, start at ``rules/__init__.py``.
"""

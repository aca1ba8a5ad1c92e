"""The shard store: a folder to which each rank writes its shards, and from which any layout can read them.

``manifest.json`` lists each tensor's *pieces*: ranges of the flattened tensor, each with its file and checksums. A
piece holds one or more *arrays* over its range, such as a weight and its optimizer's moments. The files are
``shards-<id>/rank-<n>.safetensors``, with keys ``<array>/<tensor>``. What the values mean is up to the ``Format``.
"""

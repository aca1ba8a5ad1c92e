"""Sphinx's settings for `make docs`."""

import os

# Reading the docstrings imports accel, which must not look for a card.
os.environ["ACCEL_BACKEND"] = "cpu"

project = "accel"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source folder is the repository's root.
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**", "examples/gallery/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4

autodoc_default_options = {"members": True}  # Of a module, these are the names in its __all__.
autodoc_inherit_docstrings = False
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
default_role = "code"
napoleon_use_ivar = True
html_theme = "nature"


def skip_tuple_fields(app, kind, name, member, skip, options):
    """The docstring of a named tuple describes its fields. Their own say only "Alias for field number 0"."""
    return True if str(member.__doc__).startswith("Alias for field number") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_tuple_fields)

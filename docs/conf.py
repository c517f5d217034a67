"""Sphinx's settings for the manual and the reference. CONTRIBUTING.md has the command."""

import sys
from pathlib import Path

import fluidc

sys.path.insert(0, str(Path(__file__).parent))

project = "fluidc"
release = fluidc.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "reference_pages"]

myst_heading_anchors = 3
# A backtick means code in a docstring, as it does in Markdown.
default_role = "literal"
# Dashes only, so that quotes and `...` stay as they are typed.
smartquotes_action = "D"

# Annotations name private modules and aliases; the docstrings give shapes and dtypes instead.
autodoc_typehints = "none"
napoleon_numpy_docstring = False
# Keeps a shared entry, `x, y: ...`, as one.
napoleon_use_param = False
# `Returns:` is plain prose. Otherwise whatever comes before a colon is taken for a type.
napoleon_custom_sections = ["Returns", ("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fluidc {release}"
html_show_copyright = False
html_copy_source = False

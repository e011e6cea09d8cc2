"""Sphinx's settings."""

import jaxknn

project, release = "jaxknn", jaxknn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
# The sources start at the clone's root, or docs/search.md would collide with Sphinx's search page.
include_patterns, exclude_patterns = ["docs/*", "C*.md"], [".*", "build"]
root_doc, html_extra_path = "docs/index", ["root"]
html_theme, html_title, html_show_copyright = "furo", "jaxknn", False
default_role = "literal"  # the docstrings mark code as Markdown does
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    "exclude-members": "tree_flatten, tree_unflatten, __new__",
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
python_maximum_signature_line_length = 140
toc_object_entries_show_parents = "hide"

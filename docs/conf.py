"""The documentation site. Its source is the repository's root, so that the pages' links work there and on the site."""

import re

import pyroem

project, release = "pyroem", pyroem.__version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "tutorials/README.md", "tutorials/[0-9]*.py"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "cache", 300, True
nb_execution_in_temp, nb_output_stderr, nb_merge_streams = True, "remove", True

default_role = "code"
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_inherit_docstrings = False
napoleon_custom_sections = [("Attributes", "params_style")]

smartquotes = False  # docstrings quote string arguments, such as "search"

html_theme, html_title, html_show_copyright = "furo", "pyroem", False
html_static_path, html_css_files = ["static"], ["tables.css"]
html_extra_path = ["extra"]  # index.html, which redirects from the site's root to root_doc


def keep_stars(app, what, name, documented, options, lines):
    """Shapes such as (*batch, K) are no emphasis."""
    lines[:] = [re.sub(r"(?<=[( ])\*(?=[a-z])", r"\\*", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", keep_stars)

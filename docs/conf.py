"""Sphinx's configuration: ``sphinx-build -W docs site`` builds the manual and the reference."""

from drl_agents import __version__

project, release = "drl-suite", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", project
exclude_patterns = templates_path = ["reference/templates"]

# Links name headings as GitHub does, so the pages read the same there.
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints, autodoc_member_order = "none", "bysource"
napoleon_use_ivar = True
autosummary_ignore_module_all = False

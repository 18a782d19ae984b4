"""Sphinx settings. Nothing here needs a network."""

project = "lossfleet"
copyright = "The lossfleet authors"
extensions = ["myst_parser"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3

"""A module or a report in; a view out, as ipywidgets and as static HTML.

Every action in a view is a plain Python call on the module.
"""

"""Views of nbtrt's results: static HTML, plots, and panels made of core ipywidgets."""

"""Configures Sphinx. Its source is the repository's root, so links work there and on the site."""

project = html_title = "nbtrt"
extensions = ["myst_nb", "sphinx_copybutton", "sphinx_external_toc"]
include_patterns = ["*.md", "docs/*.md", "notebooks/*.ipynb"]
external_toc_path = "docs/contents.yml"
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
nb_execution_mode = "off"  # the guides are saved with their outputs, and the tests run them
copybutton_exclude = ".gp, .go"  # prompts and outputs


def setup(app):
    """Highlight Python as IPython, which knows magics."""
    from ipython_pygments_lexers import IPython3Lexer

    app.add_lexer("python", IPython3Lexer)

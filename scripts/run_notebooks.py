"""Runs notebooks and prints their text: python -m scripts.run_notebooks [--save] NOTEBOOK ...

`--save` stores the outputs for nbval to compare with, less the live widgets, which a saved notebook
cannot show.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def run(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(
        notebook, resources=resources, record_timing=False, store_widget_state=False
    )
    with tempfile.TemporaryFile() as kernel_log:
        client.execute(stderr=kernel_log)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        print("\n>>> " + cell.source.replace("\n", "\n... "))
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET_VIEW, None)
            if text := output.get("text") or output.get("data", {}).get("text/plain"):
                print(text.rstrip())
        cell.outputs = [o for o in cell.outputs if o.get("data") or o.get("name") == "stdout"]
    if save:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for name in sys.argv[1:]:
        if name != "--save":
            run(Path(name), "--save" in sys.argv)

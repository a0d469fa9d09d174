from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

SETUP = """
import torch, nbtrt
from torch import nn
from tests.helpers import Function, Pair, Sandwich
model, x = Sandwich(), torch.randn(2, 4)
"""


class Shell:
    """A real IPython shell that raises a cell's error."""

    def __enter__(self):
        config = Config()
        config.HistoryManager.enabled = False
        self.ipython = InteractiveShell.instance(config=config)
        self.ipython.builtin_trap.activate()
        self.names = self.ipython.user_ns
        self.run("%load_ext nbtrt")
        self.run(SETUP)
        return self

    def __exit__(self, *_):
        self.run("%unload_ext nbtrt")
        self.ipython.reset(new_session=False)
        self.ipython.builtin_trap.deactivate()
        self.ipython.cleanup()
        InteractiveShell.clear_instance()

    def run(self, cell):
        with capture_output() as self.output:
            result = self.ipython.run_cell(cell, store_history=True)
        result.raise_error()
        return result

    @property
    def shown(self):
        return self.output.outputs[-1].data

    @property
    def panel(self):
        panels = self.ipython.magics_manager.registry["TRTMagics"].outputs.panels
        return list(panels.values())[-1]

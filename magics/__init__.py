"""The IPython magics. Loading them imports neither torch nor TensorRT."""

from __future__ import annotations

from typing import Any

from nbtrt.magics import completion
from nbtrt.magics.commands import TRTMagics


def register(shell: Any) -> None:
    unregister(shell)
    shell.register_magics(TRTMagics(shell))
    completion.install(shell)


def unregister(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(TRTMagics.__name__, None)
    if magics is None:
        return
    magics.outputs.close_all()
    for kind, names in magics.magics.items():
        for name in names:
            shell.magics_manager.magics[kind].pop(name, None)
    if magics in shell.configurables:
        shell.configurables.remove(magics)
    completion.remove(shell)

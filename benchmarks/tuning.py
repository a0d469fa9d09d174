"""Profiles, trials and the editor, on MiniLM: python -m benchmarks.tuning [profiles|trials|drag]"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import torch

import nbtrt
from nbtrt.shapes.recording import Recording
from tests.browser.lab import notebook
from tests.traffic import requests
from tests.trained import MINILM, pretrained

EDITOR = f"""\
%load_ext nbtrt
import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import nbtrt
from nbtrt.shapes.recording import Recording
from tests.traffic import requests
from tests.trained import MINILM, pretrained, tokenised
seen, example = Recording(), tokenised(MINILM, ["One call.", "Another."])
seen.calls = [dict.fromkeys(example, size) for size in requests(2000)]
fast = nbtrt.convert(pretrained(MINILM), (), example, shapes=seen, verify=False)
%trtshapes fast --seen $seen"""
STOPWATCH = """() => {
  window.laps = [];
  const lap = (move) => () => window.laps.push(performance.now() - move.timeStamp);
  const onMove = (move) => requestAnimationFrame(() => requestAnimationFrame(lap(move)));
  document.addEventListener("pointermove", onMove);
}"""


def profiles() -> None:
    seen = Recording()
    seen.calls = [{"ids": size, "mask": size} for size in requests(2000)]
    one = seen.fit(seen.profiles(1)).distance
    for count in (1, 2, 4, 8):
        fit = seen.fit(seen.profiles(count))
        print(
            f"{count} profiles: {fit.distance / one:.2f} of one's distance; {fit}; "
            f"the least takes {min(fit.shares):.1%}"
        )


@torch.no_grad()
def trials() -> None:
    model, draw = pretrained(MINILM), torch.Generator().manual_seed(0)
    ids = (
        torch.randint(1000, 9000, (min(b, 8), n), generator=draw)
        for b, n in requests(24, longest=128)
    )
    data = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    nbtrt.convert(torch.nn.Linear(4, 4), torch.ones(1, 4))  # so that no figure includes imports
    for precisions in (("fp16", "fp32"), ("fp32", "fp16")):
        result = nbtrt.tune(model, data, precisions=precisions, cache=False)
        for trial in result.trials:
            share = trial.seconds / result.trials[0].seconds
            print(f"  {trial.label}: {trial.seconds:.1f} s, {share:.2f} of the first")


def drag() -> None:
    """From each move of the pointer to the frame after the one that shows it."""
    with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), [EDITOR]) as lab:
        output, mouse = lab.run(0), lab.page.mouse
        output.get_by_role("button", name="Suggest").click()
        output.get_by_role("button", name="Profile 3").click()
        handle = output.locator(".nbtrt-at-max").nth(1)
        handle.hover()
        mouse.down()
        lab.page.evaluate(STOPWATCH)
        for _ in range(40):
            box = handle.bounding_box()
            mouse.move(box["x"] - 2, box["y"])
            lab.page.wait_for_timeout(120)
        ms = sorted(lab.page.evaluate("window.laps"))
        print(f"a drag: median {ms[len(ms) // 2]:.0f} ms, worst {ms[-1]:.0f} ms of {len(ms)} moves")


if __name__ == "__main__":
    for part in (profiles, trials, drag):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()

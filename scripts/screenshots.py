"""Takes the docs' pictures of the dashboard: python -m scripts.screenshots FOLDER [light|dark]"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import notebook

SETUP = """\
%load_ext nbtrt
import nbtrt, timm, torch
from torch import nn

class Whiten(nn.Module):
    def forward(self, x):
        cov = x @ x.mT / x.shape[-1] + torch.eye(x.shape[1])
        return torch.linalg.inv(cov) @ x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("resnet18", True, num_classes=0, global_pool="")
        self.pool, self.whiten, self.head = nn.AdaptiveMaxPool2d(3), Whiten(), nn.Linear(512, 10)

    def forward(self, x):
        tokens = self.pool(self.backbone(x)).flatten(2).mT
        return self.head(self.whiten(tokens)).mean(1)

model = Net().eval()
with nbtrt.record(model) as seen, torch.no_grad():
    for batch in (1, 2, 2, 3, 4, 4, 4, 4, 4, 6, 6, 10):
        model(torch.randn(batch, 3, 224, 224))"""
CONVERT = "%%trtconvert --shape x batch=1:4:8,3,224,224\nmodel(torch.randn(4, 3, 224, 224))"
QUANTISE = """\
%%trtconvert --precision int8 --calibration $batches
resnet(batches[0])"""
PHOTOGRAPHS = f"""\
import sys; sys.path.append({str(Path(__file__).resolve().parents[1])!r})
from tests.photographs import crops
resnet, batches = timm.create_model("resnet18", True).eval(), crops(32, seed=0).split(8)"""


def shoot(folder: Path, theme: str) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        notebook(
            Path(scratch), [SETUP, CONVERT, PHOTOGRAPHS, QUANTISE], f"JupyterLab {theme.title()}"
        ) as lab,
    ):
        lab.run(0)
        output = lab.run(1)

        def tab(name: str) -> None:
            output.locator(".lm-TabBar-tab", has_text=name).click()

        def save(name: str, cell: int = 1) -> None:
            lab.page.mouse.move(0, 0)
            lab.page.wait_for_timeout(700)
            lab.cell(cell).screenshot(path=folder / f"{name}-{theme}.png")

        expect(output).to_contain_text("Segments")
        save("coverage")
        tab("Latency")
        output.get_by_role("button", name="Run benchmark").click()
        expect(output.locator("img.nbtrt-plot")).to_be_visible()
        save("latency")
        tab("Accuracy")
        output.get_by_role("button", name="fp16").click()
        output.get_by_role("button", name="Rebuild").click()
        expect(output).to_contain_text("now holds the new build")
        output.get_by_role("button", name="Trace the error").click()
        expect(output.locator("img.nbtrt-plot")).to_be_visible()
        save("accuracy")
        tab("Shapes")
        output.locator(".nbtrt-opt input").nth(1).fill("4")
        expect(output.locator(".nbtrt-faulty")).to_be_visible()
        save("shapes")
        lab.run(2)
        output = lab.run(3)
        tab("Accuracy")
        expect(output.locator("img.nbtrt-plot")).to_be_visible()
        save("ranking", 3)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or ("light", "dark"):
        shoot(Path(sys.argv[1]), chosen)

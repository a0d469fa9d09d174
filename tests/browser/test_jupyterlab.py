import os
import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import CHROMIUM, notebook

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(
        CHROMIUM is None and not os.environ.get("NBTRT_REQUIRE_BROWSER"),
        reason="Chromium not found",
    ),
]

CELLS = [
    """%load_ext nbtrt
import os, time, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        while os.path.exists("hang"):
            open("hanging", "w").close()
            time.sleep(0.05)
        return self.last(self.first(x).lgamma())

model = Net().eval()""",
    "%%trtconvert --shape x 1:2:8,4\nmodel(torch.randn(2, 4))",
    'print("rows:", len(model_trt(torch.randn(12, 4))))',
]


def test_a_session_in_jupyterlab(tmp_path):
    assert CHROMIUM, "NBTRT_REQUIRE_BROWSER is set, but Chromium is not installed"
    with notebook(tmp_path, CELLS) as lab:
        lab.run(0)
        output = lab.run(1)

        def tab(name):
            output.locator(".lm-TabBar-tab", has_text=name).click()

        table = output.locator(".nbtrt-scroll").first
        expect(table).to_contain_text("aten.linear")
        output.get_by_placeholder("Search ops").fill("cannot translated")
        expect(table).not_to_contain_text("aten.linear")
        expect(table).to_contain_text("Cell In[1]:13")

        tab("Shapes")
        maximum, rebuild = (
            output.locator(".nbtrt-max input").first,
            output.get_by_role("button", name="Rebuild"),
        )
        maximum.fill("1")
        expect(output.locator(".nbtrt-faulty")).to_contain_text("min ≤ opt ≤ max")
        expect(rebuild).to_be_disabled()
        maximum.fill("")
        maximum.press_sequentially("16")
        expect(output.locator(".nbtrt-line")).to_contain_text("1:2:16,4")

        (tmp_path / "hang").touch()
        rebuild.click()
        for _ in range(600):
            lab.page.wait_for_timeout(100 * (not (tmp_path / "hanging").exists()))
        lab.interrupt()
        expect(output).to_contain_text("Interrupted")
        (tmp_path / "hang").unlink()
        expect(lab.run(2)).to_contain_text("allows 1 to 8")

        rebuild.click()
        expect(output).to_contain_text("now holds the new build")
        expect(lab.run(2)).to_have_text(re.compile("rows: 12"))

        tab("Latency")
        output.get_by_label("Seconds").fill("0.5")
        output.get_by_role("button", name="Run benchmark").click()
        plot = output.locator("img.nbtrt-plot")
        expect(plot).to_be_visible()
        assert plot.evaluate("image => image.naturalWidth") > 500

        lab.page.keyboard.press("Control+s")
        saved = tmp_path / "trial.ipynb"
        for _ in range(100):
            lab.page.wait_for_timeout(100 * ("image/png" not in saved.read_text()))
        assert "1:2:16,4" in saved.read_text() and "data:image/png" in saved.read_text()

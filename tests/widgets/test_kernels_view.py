"""The kernels view, the floors in the latency view, and two builds compared."""

import dataclasses

import pytest

from nbtrt.core.performance.gpus import GPUS
from nbtrt.widgets.kernels_html import KernelsPage


@pytest.fixture
def panel(shell):
    shell.run("from tests.inspection.models import *\nmodel = Block(16, capped)")
    shell.run("%%trtconvert --shapes $SHAPES --precision fp16 --no-verify\nmodel(X)")
    return shell.panel


def test_it_opens_at_the_worst_kernel_and_a_click_shows_anothers_lines(panel, shell):
    shell.run("%trtkernels model_trt --gpu h100")
    view, kernels = shell.panel.kernels, panel.bench.report.kernels
    assert shell.panel.tabs.selected_index == 5 and "Floor on H100" in view.summary.value
    assert "tanh" in view.bottlenecks.value and "q @ k.mT" in view.detail.value
    number = str([kernel.name for kernel in kernels].index("linear + GELU"))
    view.strip.receive({"action": "kernel", "value": number})
    assert "F.gelu(self.up(" in view.detail.value and view.strip.ticked == {"kernel": [number]}
    by_bytes, view.measure.value = view.strip.value, "FLOPs"
    assert view.strip.value != by_bytes


@pytest.mark.no_gpu
def test_both_views_follow_one_choice_of_gpu(panel):
    panel.latency.gpu.value = "Jetson AGX Orin"
    assert "Floor on Jetson AGX Orin" in panel.kernels.summary.value
    assert "Floor on Jetson AGX Orin" in panel.latency.floors.value
    assert "along length" in panel.html() and "eager torch" in panel.html()


def test_two_ticked_builds_are_compared(panel, shell):
    shell.run("half = model_trt")
    panel.bench.edit("precision", "fp32")
    panel.rebuild.click()
    for number in "21":
        assert "What changed" not in panel.builds.widget.value
        panel.builds.widget.receive({"action": "compare", "value": number, "on": True})
    assert "fp16 → fp32" in panel.builds.widget.value
    assert "trade-off" not in panel.builds.widget.value  # unverified builds have no error to plot
    shell.run("found = %trtkernels half model_trt")
    assert shell.names["found"].names == ("half", "model_trt")


def test_users_text_stays_text(panel):
    report = panel.bench.report
    line = report.kernels[0].lines[0]._replace(module="<b>{x}", source="<i>", code="<script>")
    kernels = [dataclasses.replace(kernel, lines=(line,)) for kernel in report.kernels]
    page = KernelsPage(dataclasses.replace(report, kernels=kernels), GPUS["T4"], is_live=True)
    html = page.static() + page.detail(0)
    assert "&lt;b&gt;{x}" in html and not any(x in html for x in ("<b>{x}", "<i>", "<script>"))


@pytest.mark.gpu
def test_measured_times_join_the_kernels(panel):
    panel.latency.seconds.value = 0.05
    panel.latency.run.click()
    assert "of which the floor is" in panel.kernels.detail.value
    assert "Measured" in panel.kernels.summary.value

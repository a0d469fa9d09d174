import dataclasses
import weakref

import pytest
import torch
from ipywidgets.widgets.widget import _instances

import nbtrt
from nbtrt.core.report_rows import OpRow, SegmentRow
from nbtrt.widgets import workbench
from nbtrt.widgets.coverage import CoverageExplorer
from nbtrt.widgets.dashboard import Dashboard
from nbtrt.widgets.report_html import report_html
from tests.helpers import Sandwich, assert_same


@pytest.fixture
def panel(shell):
    shell.run("model = Pair(lambda x, y: (torch.cat([x, y], 1) @ torch.ones(8, 3)).lgamma()[2])")
    shell.run(
        "%%trtconvert --shape x n=3:4:8,4 --shape y n,4\nmodel(torch.rand(4, 4), torch.rand(4, 4))"
    )
    return shell.panel


def field(panel, name, owner="x", axis=0):
    return panel.shapes.rows[owner, axis].fields[name]


def remark(panel, owner="x", axis=0):
    return panel.shapes.rows[owner, axis].remark.value


def test_search_status_and_tree(panel):
    view = panel.coverage
    assert view.table.value.index("aten.lgamma") < view.table.value.index("aten.cat")
    view.search.value = "MATMUL"
    assert "aten.matmul" in view.table.value and "aten.cat" not in view.table.value
    view.search.value, view.status.value = "", "torch"
    assert "nbtrt.converter" in view.table.value and "aten.matmul" not in view.table.value
    view.grouping.value = "By module"
    assert "2 in torch" in view.table.value


def test_tied_axes_move_together_and_rebuild_replaces_the_variable(panel, shell):
    old = weakref.ref(shell.names["model_trt"].engines[0])
    field(panel, "max").value = "12"
    assert field(panel, "max", "y").value == "12"
    assert "Not built yet" in panel.line.value
    panel.rebuild.click()
    assert_same(
        shell.names["model_trt"],
        shell.names["model"],
        torch.rand(12, 4),
        torch.rand(12, 4),
        rtol=1e-2,
    )
    assert [report.shapes[0]["x"] for report in panel.bench.history] == ["n=3:4:8,4", "n=3:4:12,4"]
    assert old() is None


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("max", "2", "min ≤ opt ≤ max"),
        ("min", "one", "whole number"),
        ("min", "1", "narrows axis 0"),
        ("name", "a b", "one word"),
    ],
)
def test_a_fault_shows_beside_its_field_and_is_not_clamped(panel, name, text, fault):
    good, field(panel, name).value = field(panel, name).value, text
    assert fault in remark(panel)
    assert (field(panel, name).value, panel.rebuild.disabled) == (text, True)
    field(panel, name).value = good
    assert (remark(panel), panel.rebuild.disabled) == ("", False)


def test_the_line_reproduces_the_edited_state(panel, shell):
    panel.shapes.copy.click()
    for name, text in (("max", "64"), ("opt", "32"), ("min", "16")):
        field(panel, name).value = text
    panel.shapes.profile.value = 0
    panel.shapes.remove.click()
    panel.accuracy.precision.value = "fp16"
    next(
        box for box in panel.ticks["torch_ops"].boxes if box.description == "aten.cat"
    ).value = True
    panel.rebuild.click()
    built, line = shell.names["model_trt"], panel.bench.magic_line()
    assert "--resize-example" in line and "kept in torch by torch_ops" in repr(built.report)
    shell.run(f"{line}\nmodel(torch.rand(4, 4), torch.rand(4, 4))")
    assert shell.names["model_trt"].engines[0].plan == built.engines[0].plan
    assert shell.panel.bench.magic_line() == line


def test_the_last_profile_stays(panel):
    panel.shapes.remove.click()
    assert "needs one profile" in panel.message.value
    panel.shapes.add.click()
    assert panel.bench.magic_line().count("--profile") == 1


@pytest.mark.parametrize(
    ("error", "words"),
    [(KeyboardInterrupt, "Interrupted"), (ZeroDivisionError, "ZeroDivisionError")],
)
def test_a_failed_rebuild_keeps_the_module(panel, shell, monkeypatch, error, words):
    def fail(*_):
        raise error

    old = shell.names["model_trt"]
    panel.accuracy.precision.value = "int8"
    panel.rebuild.click()
    assert "calibration=" in panel.message.value
    monkeypatch.setattr(workbench, "rebuild", fail)
    panel.rebuild.click()
    assert words in panel.message.value
    assert shell.names["model_trt"] is old and not panel.rebuild.disabled


def test_latency_and_error_plots_reach_the_saved_output(panel):
    panel.latency.seconds.value = 0.05
    panel.latency.run.click()
    panel.accuracy.trace.click()
    bundle = panel._repr_mimebundle_()
    assert (panel.message.value, bundle["text/html"].count("data:image/png")) == ("", 2)
    assert "p99" in bundle["text/plain"]


def test_sizes_seen_show_against_the_ranges(shell):
    shell.run(
        "with nbtrt.record(model) as seen:\n    [model(torch.ones(n, 4)) for n in (2, 2, 3, 9)]"
    )
    shell.run("%trtconvert --shape x 1:4,4 model(x)")
    assert "1 of 4 outside" in remark(shell.panel)
    shell.panel.shapes.propose.click()
    assert "all fit" in remark(shell.panel) and "2:2:9,4" in shell.panel.line.value


def test_running_again_closes_the_old_widgets(shell):
    shell.run("%trtconvert model(x)")
    first, count = shell.panel, len(_instances)
    shell.run("%trtconvert model(x)")
    assert (first.widget.comm, len(_instances)) == (None, count)


def test_five_thousand_ops_take_no_more_widgets_and_little_html():
    module = nbtrt.convert(Sandwich(), torch.ones(1, 4))
    rows = tuple(
        OpRow(
            f"aten.op{i % 50}", 1, "native", module=f"blocks.{i // 10}.layer{i}", source=f"m.py:{i}"
        )
        for i in range(5000)
    )
    counts = []
    for report in (module.report, dataclasses.replace(module.report, ops=rows)):
        before = len(_instances)
        module._converted.report = report
        dashboard = Dashboard(workbench.Workbench("m", module, {}))
        counts.append(len(_instances) - before)
        assert len(dashboard.html()) < 400_000
        dashboard.close()
    assert counts[0] == counts[1]


def test_users_text_stays_text():
    evil = "<img src=x onerror=alert(1)>\"'"
    row = OpRow(evil, 1, "torch", evil, evil, evil, evil, evil, evil, 1, evil)
    report = nbtrt.Report(
        evil, (row,), (SegmentRow("torch", 1, 1, evil, evil, (evil,), (evil,)),), notices=(evil,)
    )
    explorer = CoverageExplorer(report)
    explorer.coverage.grouping.value = "By module"
    for html in (report_html(report, evil), explorer.coverage.table.value):
        assert "<img" not in html and "&lt;img" in html
    explorer.close()


def test_the_ranking_is_plotted_and_listed_with_names_as_text(shell):
    shell.run(
        "from tests.precision.test_quantisation import Fragile\n"
        "model, data = torch.nn.Sequential().eval(), list(torch.randn(4, 32, 64))\n"
        "model.add_module('<b>$x_$', Fragile())"
    )
    shell.run("%%trtconvert --precision int8 --calibration $data\nmodel(data[0])")
    view, html = shell.panel.accuracy, report_html(shell.names["model_trt"].report)
    assert "the worst 1 had to stay" in view.ranking.value and "<img" in view.ranking.value
    assert "&lt;b&gt;$x_$.layers.2" in html and "<b>$x" not in html
    view.precision.value = "fp16"
    shell.panel.rebuild.click()
    assert view.ranking.value == ""

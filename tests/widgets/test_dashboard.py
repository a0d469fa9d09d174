import dataclasses
import weakref

import pytest
import torch
from ipywidgets.widgets import widget

import nbtrt
from nbtrt.core.errors import TuningError
from nbtrt.core.report_rows import OpRow, SegmentRow
from nbtrt.module import conversion_of
from nbtrt.widgets import workbench
from nbtrt.widgets.coverage import CoverageExplorer
from nbtrt.widgets.dashboard import Dashboard
from nbtrt.widgets.report_html import report_html
from tests.helpers import Sandwich, assert_same


def open_widgets():
    return len(widget._instances if hasattr(widget, "_instances") else widget.Widget.widgets)


@pytest.fixture
def panel(shell):
    shell.run("from torch.special import bessel_j0")
    shell.run("model = Pair(lambda x, y: bessel_j0(torch.cat([x, y], 1) @ torch.ones(8, 3))[2])")
    shell.run(
        "%%trtconvert --shape x n=3:4:8,4 --shape y n,4\nmodel(torch.rand(4, 4), torch.rand(4, 4))"
    )
    return shell.panel


def faults(panel):
    return " ".join(fault["text"] for fault in panel.shapes.ranges.state["faults"])


def entry(panel):
    state = panel.shapes.ranges.state
    return state["profiles"][state["selected"]][0]


def adopt(panel, number):
    assert f'data-value="{number}"' in panel.builds.widget.value
    panel.builds.widget.receive({"action": "adopt", "value": str(number)})


def test_search_status_and_tree(panel):
    view = panel.coverage
    assert view.table.value.index("aten.special_bessel_j0") < view.table.value.index("aten.cat")
    view.search.value = "MATMUL"
    assert "aten.matmul" in view.table.value and "aten.cat" not in view.table.value
    view.search.value, view.status.value = "", "torch"
    assert "nbtrt.converter" in view.table.value and "aten.matmul" not in view.table.value
    view.grouping.value = "By module"
    assert "2 in torch" in view.table.value


def test_tied_axes_move_together_and_rebuild_replaces_the_variable(panel, shell):
    old = weakref.ref(shell.names["model_trt"].engines[0])
    assert [a["where"] for a in panel.shapes.ranges.state["axes"] if a["isMain"]] == ["x:0, y:0"]
    panel.shapes.edit("n", max=12)
    assert "Not built yet" in panel.line.value
    panel.rebuild.click()
    assert_same(
        shell.names["model_trt"],
        shell.names["model"],
        torch.rand(12, 4),
        torch.rand(12, 4),
        rtol=1e-2,
    )
    assert [b.shapes[0]["x"] for b in panel.bench.history.builds] == ["n=3:4:8,4", "n=3:4:12,4"]
    assert old() is None
    adopt(panel, 1)
    assert shell.names["model_trt"].report.shapes[0]["x"] == "n=3:4:8,4"
    assert (len(panel.bench.history.builds), entry(panel)["max"]) == (2, "8")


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
    def type_in(value):
        panel.shapes.ranges.receive({"serial": 1, "profile": 0, "row": 0, "values": {name: value}})

    good = entry(panel)[name]
    type_in(text)
    assert fault in faults(panel)
    assert (entry(panel)[name], panel.rebuild.disabled) == (text, True)
    type_in(good)
    assert (faults(panel), panel.rebuild.disabled) == ("", False)


def test_the_line_reproduces_the_edited_state(panel, shell):
    panel.shapes.copy.click()
    panel.shapes.edit("n", min=16, opt=32, max=64)
    panel.shapes.ranges.receive({"serial": 1, "profile": 0})
    panel.shapes.remove.click()
    panel.accuracy.precision.value = "fp16"
    assert 'data-action="torch_ops" data-value="aten.cat"' in panel.coverage.table.value
    panel.coverage.table.receive({"action": "torch_ops", "value": "aten.cat", "on": True})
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
    monkeypatch.setattr(workbench.Result, "rebuilt", fail)
    panel.rebuild.click()
    assert words in panel.message.value
    assert shell.names["model_trt"] is old and not panel.rebuild.disabled


@pytest.mark.slow
@pytest.mark.no_gpu
def test_latency_and_error_plots_reach_the_saved_output(panel):
    panel.latency.seconds.value = 0.05
    panel.latency.run.click()
    panel.accuracy.trace.click()
    bundle = panel._repr_mimebundle_()
    assert (panel.message.value, bundle["text/html"].count("data:image/png")) == ("", 2)
    assert "p50" in bundle["text/plain"]
    panel.shapes.edit("n", max=16)
    panel.rebuild.click()
    panel.latency.run.click()
    assert "The latency of each build" in panel.latency.result.value
    assert "Latency" not in panel.builds.widget.value  # the preview's time is no build's


def test_sizes_seen_show_against_the_ranges(shell):
    shell.run(
        "with nbtrt.record(model) as seen:\n    [model(torch.ones(n, 4)) for n in (2, 2, 3, 9)]"
    )
    shell.run("%trtconvert --shape x 1:4,4 model(x)")
    state = shell.panel.shapes.ranges.state
    assert (state["axes"][0]["seen"], state["counts"]) == ([2, 3, 9], [2, 1, 1])
    assert "75.0% of the calls covered" in shell.panel.html()
    shell.panel.shapes.count.value = 1
    shell.panel.shapes.suggest.click()
    assert "2:2:9,4" in shell.panel.line.value


def test_coverage_leads_with_the_next_step_and_maps_the_model(shell):
    shell.run("model = Sandwich(torch.special.bessel_j0)")
    shell.run("%trtconvert model(x)")
    view = shell.panel.coverage
    assert "This op (aten.special_bessel_j0) splits the model into 2 engines" in view.overview.value
    assert "first: 53.3% of FLOPs, in TensorRT fp32" in view.overview.value
    view.overview.receive({"action": "search", "value": "first"})
    assert "<code>first</code>" in view.table.value and "<code>last</code>" not in view.table.value


@pytest.mark.slow
@pytest.mark.no_gpu
def test_the_tuner_binds_the_best_and_any_trial_can_be_adopted(shell):
    shell.run("calls = [torch.randn(n, 4) for n in (1, 1, 2, 30, 32)]\nscore = lambda m: 1.0")
    shell.run("%trttune model --data $calls --metric $score --precisions fp32,fp16 --profiles 1,2")
    panel = shell.panel
    assert "the lowest floor" in panel.builds.widget.value
    assert "Best of 4 trials" in shell.shown["text/plain"]
    adopt(panel, 4)
    built, line = shell.names["model_trt"], panel.bench.magic_line()
    assert (built.report.precision, len(built.report.shapes)) == ("fp16", 2)
    shell.run("%trtshapes model_trt")
    assert len(shell.panel.bench.history.builds) == 4
    shell.run(f"{line}\nmodel(calls[2])")
    assert shell.names["model_trt"].engines[0].plan == built.engines[0].plan


@pytest.mark.no_gpu
def test_the_tuner_on_an_accelerated_object(shell):
    shell.run("model_trt = nbtrt.accelerate(model, lambda model: model(x))")
    shell.run("%trttune model_trt --precisions fp32,fp16")
    assert "Best of 2 trials" in shell.shown["text/html"]
    other = 3 - shell.panel.bench.history.number
    adopt(shell.panel, other)
    precision = nbtrt.analyze(shell.names["model_trt"]).precision
    assert precision == ("fp32", "fp16")[other - 1]
    assert ("--precision fp16" in shell.panel.line.value) == (precision == "fp16")


def test_each_axis_of_an_accelerated_object_has_a_row_under_its_name(shell):
    model, x = torch.nn.Conv2d(3, 8, 3).eval(), torch.randn(8, 3, 8, 8)
    shell.names["fast"] = nbtrt.accelerate(model, lambda model: model(x))
    shell.run("%trtshapes fast")
    editor = shell.panel.shapes
    assert [axis["label"] for axis in editor.ranges.state["axes"]] == ["batch", "height", "width"]
    editor.edit("width", max=16)
    shell.panel.rebuild.click()
    ((built,),) = (part.shapes for part in nbtrt.analyze(shell.names["fast"]).parts)
    assert built == {"input": "8,3,8,width=8:8:16"}


def test_a_tuning_that_accepts_nothing_shows_its_trials_and_binds_nothing(shell):
    with pytest.raises(TuningError):
        shell.run("%trttune model --data $x --precisions fp32 --max-memory 1")
    assert "model_trt" not in shell.names
    assert any("max_memory" in output.data["text/plain"] for output in shell.output.outputs)


def test_running_again_closes_the_old_widgets(shell):
    shell.run("%trtconvert model(x)")
    first, count = shell.panel, open_widgets()
    shell.run("%trtconvert model(x)")
    assert (first.widget.comm, open_widgets()) == (None, count)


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
        before = open_widgets()
        conversion_of(module).report = report
        dashboard = Dashboard(workbench.Workbench("m", module, {}))
        counts.append(open_widgets() - before)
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

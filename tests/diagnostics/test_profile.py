"""What a profile counts, its web page, and kernels in PyTorch's profiler."""

from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch_harness import compiled

import stridewise as sw
from stridewise.diagnostics.page.graph import _repetitions

X = np.ones((100, 64), "f")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def counted(profile):
    return {row.name: (row.kind, row.runs, row.bytes) for row in profile.rows}


def test_each_step_has_its_runs_and_bytes():
    inner = sw.jit(lambda x: np.sort(x * 2))
    profile = sw.profile(lambda x: inner(inner(x)), X)
    both = 2 * 2 * X.nbytes
    assert counted(profile) == {"mul": ("kernel", 2, both), "sort": ("library", 2, both)}
    assert sum(profile.split().values()) == pytest.approx(1)
    assert "102 kB" in str(profile) and "test_profile.py" in str(profile)


def test_symbolic_sizes_are_counted_as_they_are_in_the_call():
    run = compiled(lambda x: x * 2, dynamic=True)
    run(torch.ones(50, 40))
    (row,) = sw.profile(run, torch.ones(70, 30)).rows
    assert (row.bytes, row.operations) == (2 * 4 * 2100, 2100)


def test_a_model_has_a_section_for_each_pass():
    model = compiled(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.Tanh()))
    profile = sw.profile(lambda x: model(x).sum().backward(), torch.ones(2, 3, 10, 10))
    forward, backward = ({row.name: row for row in section.rows} for section in profile.sections)
    assert forward["aten.convolution"].operations == 2 * (2 * 8 * 8 * 8) * 27
    assert forward["tanh"].bytes == 2 * 4 * 1024 and backward["tanh_backward"].bytes == 3 * 4 * 1024
    assert "Sequential (backward)" in Page(profile._repr_html_()).text


def test_the_emulator_is_not_timed():
    with pytest.raises(sw.StridewiseError, match="emulate=True"):
        sw.profile(sw.jit(lambda x: x + 1, target="sm_80", emulate=True), X)


def test_the_page_is_whole_and_keeps_names_as_text(tmp_path):
    hostile = '"><img src=x></svg>&lt;'
    source = tmp_path / "<b title=''>.py"
    source.write_text("def f(d):\n    return np.exp(d[KEY]).sum(1)  # </code><script>\n")
    exec(compile(source.read_text(), str(source), "exec"), namespace := {"np": np, "KEY": hostile[:12]})
    namespace["f"].__name__ = hostile + "\udc80"
    sw.profile(sw.jit(namespace["f"]), {hostile[:12]: X}).save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert all(
        text in page.text for text in (hostile, source.name, "</code><script>", f"d[{hostile[:12]!r}]")
    )
    assert not {"img", "script", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 2 and page.tags.count("circle") == 1 and "exp_sum:" in page.text


def test_a_call_that_ran_plainly_still_has_a_page():
    with pytest.warns(sw.FallbackWarning):
        profile = sw.profile(sw.jit(lambda x: x[x > 0]), X)
    assert not profile.rows and "ran uncompiled" in Page(profile._repr_html_()).text


def test_repeated_layers_are_found():
    assert list(_repetitions("xaabaabaaby")) == [(0, 1, 1), (1, 3, 3), (10, 1, 1)]


@pytest.mark.parametrize("make", [sw.jit, compiled])
@pytest.mark.parametrize("gradients", [False, True])
def test_kernels_have_their_names_in_pytorchs_profiler(make, gradients):
    run, x = make(lambda x: x.tanh().softmax(-1)), torch.randn(8, 40, requires_grad=gradients)
    expected = run(x)
    with torch.profiler.profile() as profiler:
        found = run(x)
        if gradients:
            found.sum().backward()
    names = [event.name for event in profiler.events() if event.name.startswith("stridewise::")]
    assert names[0] == "stridewise::tanh_softmax" and len(names) == 1 + gradients and found.equal(expected)


def test_a_loaded_program_claims_no_speed_up(tmp_path):
    sw.compile(np.exp, x := np.ones(100)).save(tmp_path / "exp.sw")
    profile = sw.profile(sw.load(tmp_path / "exp.sw"), x)
    assert profile.plain_seconds is None and "no plain function" in str(profile)
    assert "uncompiled" not in str(profile) + profile._repr_html_()

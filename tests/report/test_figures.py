import dataclasses
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import image, pyplot

from jaxcond import InputError, Report
from jaxcond.report import AbstractDetails, Collection, Table, as_label

LABEL = "<b>&$\\x$"


@dataclasses.dataclass
class Details(AbstractDetails):
    def panels(self):
        def panel(title, heights):
            return lambda axes: (axes.plot(heights, "r"), axes.set_title(title))

        return [panel("Loss", [3, 1]), panel("Loss by layer", [1, 2]), panel(as_label(LABEL), [0])]

    def tables(self):
        return []


REPORT = Report.of(
    topic="demo",
    claim="It agrees.",
    verdict="holds",
    reason="Measured.",
    error=0.0,
    tolerance=0.05,
    conditions={},
    details=Details(),
    dtype=np.float32,
)


def test_plots_are_saved_in_each_format_and_no_figure_stays_open(tmp_path):
    for name in ("a.png", "a.PDF", "a.svg", "b.svg"):
        REPORT.save(tmp_path / name)
    pixels = image.imread(tmp_path / "a.png")
    assert pixels.shape[1] > 3 * pixels.shape[0] and (pixels[..., :3] == (1, 0, 0)).all(-1).any()
    pdf = (tmp_path / "a.PDF").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    assert not pyplot.get_fignums()
    with pytest.raises(InputError, match="only plots"):
        Report.load(tmp_path / "a.png")


def test_several_reports_are_one_figure(tmp_path):
    Collection(Table.of("Both", (), ()), {"Before": REPORT, "After": REPORT}).save(
        tmp_path / "a.svg"
    )
    text = (tmp_path / "a.svg").read_text()
    assert "Before" in text and "After" in text and text.count("Loss by layer") == 2


@pytest.mark.parametrize(("panel", "heights"), [(1, [1, 2]), ("LAYER", [1, 2]), ("loss", [3, 1])])
def test_one_panel_goes_on_the_users_axes(panel, heights):
    figure, (mine, other) = pyplot.subplots(1, 2, figsize=(4, 2))
    assert REPORT.plot(panel, axes=mine) is figure
    assert mine.lines[0].get_ydata().tolist() == heights and not other.lines
    assert figure.get_size_inches().tolist() == [4, 2] and len(pyplot.get_fignums()) == 1
    assert len(REPORT.plot(panel).axes) == 1


@pytest.mark.parametrize("panel", [3, "los", "gain", None])
def test_a_panel_that_is_not_one_plot_gets_their_list(panel):
    with pytest.raises(InputError, match=r"1 \('Loss by layer'\)"):
        REPORT.plot(panel, axes=pyplot.subplots()[1])

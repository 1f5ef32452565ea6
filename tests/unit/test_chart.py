"""The chart's generated parts."""

from gresgate.kube import crds
from gresgate.lab.install import CHART


def test_the_crds_in_the_chart_are_those_that_the_records_generate():
    assert {path.name: path.read_text() for path in (CHART / "crds").iterdir()} == crds.rendered()

"""The chart's generated parts."""

from gresgate.kube import crds
from gresgate.lab import chart_schema
from gresgate.lab.install import CHART


def test_the_crds_in_the_chart_are_those_that_the_records_generate():
    assert {path.name: path.read_text() for path in (CHART / "crds").iterdir()} == crds.rendered()


def test_the_values_schema_is_the_one_that_the_models_generate():
    assert (CHART / "values.schema.json").read_text() == chart_schema.rendered()

import json

import pytest
from typer.testing import CliRunner

from gresgate.cli import app


@pytest.mark.long
def test_packing_meets_its_targets():
    report = json.loads(CliRunner().invoke(app, ["bench", "pack", "-o", "json"]).stdout)
    ratios = report["ratio_to_first_fit"]
    assert ratios["0.8"] <= 0.42
    assert ratios["0.9"] <= 0.60
    assert report["half_movable"]["ratio_to_first_fit"] <= 0.45
    assert 0 < report["half_movable"]["moves_per_admitted_pod"] < 0.05

import json

import pytest
from typer.testing import CliRunner

from gresgate.cli import app


@pytest.mark.long
def test_packing_meets_its_targets():
    ratios = json.loads(CliRunner().invoke(app, ["bench", "pack", "-o", "json"]).stdout)["ratio_to_first_fit"]
    assert ratios["0.8"] <= 0.42
    assert ratios["0.9"] <= 0.60

import os

import pytest


def require(tier, why_not):
    """A user's machine may lack a tier. CI may not."""
    if why_not and os.environ.get("CI") == "true":
        pytest.fail(f"{tier} cannot run: {why_not}")
    if why_not:
        pytest.skip(f"{tier} cannot run: {why_not}")

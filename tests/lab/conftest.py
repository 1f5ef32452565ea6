"""Each module has one lab, of its own SHAPE. After each test, all that its pods held must have come back."""

import pytest

from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User
from tests.support.labs import clear, running_lab


@pytest.fixture(scope="module")
def module_lab(request, tmp_path_factory):
    with running_lab(tmp_path_factory, request.module.SHAPE) as lab:
        yield lab


@pytest.fixture
def lab(module_lab):
    yield module_lab
    clear(module_lab)


@pytest.fixture
def mig(lab):
    return User(lab.api, "mig")


@pytest.fixture
def hpc(lab):
    return User(lab.api, "hpc")


@pytest.fixture
def slurm(lab):
    return Operator(lab.plan)


@pytest.fixture
def shared(lab):
    return User(lab.api, "shared")

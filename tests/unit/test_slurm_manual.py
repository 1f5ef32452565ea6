import pytest

from gresgate.lab.slurm.manual import EXCERPTS
from tests.support.slurm_manual import BLOCKS


@pytest.mark.parametrize("excerpt", sorted(EXCERPTS.iterdir()), ids=lambda path: path.name)
def test_the_lab_sets_up_slurm_with_what_the_manual_prints(excerpt):
    assert excerpt.read_text() in BLOCKS

import pytest

from gresgate.lab.processes import Processes, wait_for


@pytest.fixture
def processes(tmp_path):
    processes = Processes(tmp_path)
    processes.launch("sleeper", ["sleep", 600])
    yield processes
    processes.stop("sleeper")


def test_a_program_that_dies_is_restarted_and_one_that_runs_is_not(processes):
    assert not processes.restart_if_exited("sleeper")
    (first := processes.find("sleeper")).kill()
    wait_for(lambda: processes.restart_if_exited("sleeper"), "the restart")
    assert processes.find("sleeper") not in (None, first)


def test_a_program_that_was_stopped_stays_so_until_it_is_started(processes):
    processes.stop("sleeper")
    assert not processes.restart_if_exited("sleeper")
    processes.start("sleeper")
    processes.find("sleeper").kill()
    wait_for(lambda: processes.restart_if_exited("sleeper"), "the restart")

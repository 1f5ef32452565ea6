from tests.lab.conftest import lab, module_lab  # noqa: F401

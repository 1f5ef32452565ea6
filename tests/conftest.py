import os

from hypothesis import settings

os.environ.setdefault("GOGC", "400")  # the labs' control planes spend memory to save CPU

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

import os
from importlib.util import find_spec

from hypothesis import settings

# The tests run side by side, where more threads would only get in each other's way.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Every module is imported for its docstring examples, but these need the sb3 extra.
SB3_PATHS = ["drl_agents/deep", "drl_agents/tabular/vec_env.py", "tests/drl_agents/deep/helpers.py"]
collect_ignore = [] if find_spec("sb3_contrib") else SB3_PATHS

import sys

import pytest


@pytest.fixture(autouse=True)
def limit_torch_threads():
    """Use one thread: more slow down small networks, especially with parallel test workers."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)

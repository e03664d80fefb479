"""The benchmarks are too slow for the test suite, so only their imports are tested."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULE_NAMES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
DEEP_MODULE_NAMES = {
    "benchmarks.accuracy.cartpole",
    "benchmarks.accuracy.continuous",
    "benchmarks.accuracy.joint_returns",
    "benchmarks.speed.continuous",
    "benchmarks.accuracy.two_peaks",
    "benchmarks.accuracy.deep_objectives",
    "benchmarks.speed.deep",
    "benchmarks.speed.deep_tianshou",
}


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_imports_without_the_peer_libraries(module_name):
    if module_name in DEEP_MODULE_NAMES:
        pytest.importorskip("sb3_contrib")
    module = importlib.import_module(module_name)
    if module_name.startswith("benchmarks.speed."):
        assert callable(module.run_benchmarks)

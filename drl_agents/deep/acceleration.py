"""Compilation and CUDA graphs for a function of tensors that is called many times.

A small network's update is some hundred operations, and dispatching them takes several times as
long as their arithmetic. Both methods record the operations once, including the backward pass and
the optimiser's step. The function may update parameters in place, but Python values are frozen.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode

type Outputs = tuple[Tensor | None, ...]
type FlatFunction = Callable[..., Outputs]

# Calls before a CUDA graph is captured, in which libraries allocate their workspaces.
WARM_UP_CALLS = 3


class RecordedFunction:
    """Calls `function`, whose arguments are tuples and dicts of tensors, in compiled form.

    Each combination of the arguments' shapes is compiled once, and on a GPU also captured in a
    CUDA graph. The result is a flat tuple.
    """

    def __init__(self, function: Callable[..., Outputs]) -> None:
        self._function = function
        self._recordings: dict[tuple[Any, ...], FlatFunction] = {}

    def __call__(self, *arguments: Any) -> Outputs:
        leaves = _flatten(arguments, [])
        shapes = tuple([None if leaf is None else leaf.shape for leaf in leaves])
        tensors = [leaf for leaf in leaves if leaf is not None]
        if (recording := self._recordings.get(shapes)) is None:

            def recording(*tensors: Tensor) -> Outputs:
                return self._function(*_replace_tensors(arguments, iter(tensors)))

            recording = CompiledFunction(recording)
            if tensors[0].is_cuda:
                recording = CapturedFunction(recording)
            self._recordings[shapes] = recording
        return recording(*tensors)


class CompiledFunction:
    """Traces the first call, and runs later ones with Inductor, the backend of `torch.compile`.

    `torch.compile` itself verifies its assumptions at each call, which is slow for small networks.
    """

    def __init__(self, function: FlatFunction) -> None:
        self._function = function
        self._compiled: Any = None

    def __call__(self, *inputs: Tensor) -> Outputs:
        # Inductor's code is specific to the strides.
        inputs = tuple([each.contiguous() for each in inputs])
        if self._compiled is None:
            return self._compile(inputs)
        return self._compiled(*inputs, *self._state)  # type: ignore[no-any-return]

    def _compile(self, inputs: tuple[Tensor, ...]) -> Outputs:
        results = []

        def record_result(*inputs: Tensor) -> Outputs:
            results.append(self._function(*inputs))
            return results[0]

        with TraceableOneHot():
            graph = make_fx(record_result)(*inputs)
        graph, self._state = _convert_constants_to_inputs(graph)
        with torch.no_grad():
            self._compiled = torch._inductor.compile(
                graph, [*inputs, *self._state], {"size_asserts": False}
            )
        return results[0]


class TraceableOneHot(TorchFunctionMode):
    """Replaces `one_hot`, which SB3 applies to discrete observations and which reads them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.one_hot and kwargs:
            classes = torch.arange(kwargs["num_classes"], device=args[0].device)
            return (args[0].unsqueeze(-1) == classes).long()
        return func(*args, **kwargs or {})


class CapturedFunction:
    """Replays the kernels of `function` as one CUDA graph."""

    def __init__(self, function: FlatFunction) -> None:
        self._function, self._call_count = function, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, *inputs: Tensor) -> Outputs:
        self._call_count += 1
        if self._call_count <= WARM_UP_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                outputs = self._function(*inputs)
            torch.cuda.synchronize()
            return outputs
        if self._call_count == WARM_UP_CALLS + 1:
            self._inputs = [each.clone() for each in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._outputs = self._function(*self._inputs)
        torch._foreach_copy_(self._inputs, inputs)
        self._graph.replay()
        # The next replay overwrites these.
        return tuple([None if each is None else each.clone() for each in self._outputs])


def is_tracing() -> bool:
    """Return whether the calling code is being traced for compilation."""
    return get_proxy_mode() is not None


def _convert_constants_to_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Return a trace that takes the tensors it refers to as further inputs, and those tensors."""
    graph, placeholders, tensors = module.graph, dict[int, fx.Node](), list[Tensor]()
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr", sort=True):
        tensor = getattr(module, node.target)
        if id(tensor) not in placeholders:
            with graph.inserting_after(last_input):
                last_input = placeholders[id(tensor)] = graph.placeholder(f"state_{len(tensors)}")
            tensors.append(tensor.detach())
        node.replace_all_uses_with(placeholders[id(tensor)])
        graph.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), graph), tensors


def _flatten(tree: Any, leaves: list[Tensor | None]) -> list[Tensor | None]:
    """Append the leaves of `tree` to `leaves`."""
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, tuple | dict):
            _flatten(child, leaves)
        else:
            leaves.append(child)
    return leaves


def _replace_tensors(tree: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _replace_tensors(child, tensors) for key, child in tree.items()}
    if isinstance(tree, tuple):
        children = [_replace_tensors(child, tensors) for child in tree]
        return getattr(tree, "_make", tuple)(children)
    return None if tree is None else next(tensors)

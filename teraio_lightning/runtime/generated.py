"""Reads the Python module that Inductor has generated for a graph: which kernels it launches, and how much
it allocates. Code that could launch anything in another way is not understood, and its graph stays closed.
"""

from __future__ import annotations

import ast
import re
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import torch

ALLOCATORS = {"empty_strided_cpu": "cpu", "empty_strided_cuda": "cuda"}  # and their devices

# These go through the dispatcher, or touch no tensor's elements.
_HARMLESS = re.compile(
    r"""(extern_kernels|aten|inductor_ops|torch\.ops|math)\..+ | torch\.\w+
    | torch\.cuda\.(_DeviceGuard|set_device) | get_raw_stream | assert_\w+ | copy_\w*misaligned
    | reinterpret_tensor | alloc_from_pool | empty_strided_cpu_pinned | empty_strided(_cpu|_cuda)?
    | min | max | int | float | bool | abs | round | len | RuntimeError""",
    re.VERBOSE,
)
_NAMES_A_SIZE = re.compile(r"s\d+|\w+_(size|stride)")
_WIDEST_RESULT = "torch.float32"  # assumed for the results of PyTorch's own kernels, whose type is not shown


class GeneratedCode:
    """What is known of the function `call` in one generated module."""

    def __init__(self, call: ast.FunctionDef, kernels: dict[str, set[int] | None]) -> None:
        self.kernels = kernels  # with the positions of the arguments that a C++ kernel only reads
        self._parameters: list[str] = []
        prelude, sizes = list[str](), list[str]()
        self._events: list[tuple[int, int]] = []  # a buffer's index, and 1 for its birth or -1 for its death
        buffers: dict[str, int] = {}  # by the names that keep them alive

        def add(name: str, shape: ast.expr, dtype: str) -> None:
            buffers[name] = len(sizes)
            self._events.append((len(sizes), 1))
            sizes.append(f"prod({ast.unparse(shape)}) * {dtype}.itemsize")

        statements = (node for node in ast.walk(call) if isinstance(node, ast.stmt))
        for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
            match node:
                case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                    self._parameters = list(map(ast.unparse, names))
                case ast.Assign([ast.Name(name)], _) if _NAMES_A_SIZE.fullmatch(name):
                    prelude.append(ast.unparse(node))
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name(allocator), [shape, _, dtype])) if (
                    allocator in ALLOCATORS
                ):
                    add(name, shape, ast.unparse(dtype))
                case ast.Assign([ast.Name(name)], ast.Name(source) | ast.Call(_, [ast.Name(source), *_])) if (
                    source in buffers and _is_view(node.value)
                ):
                    buffers[name] = buffers[source]
                case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), shape, *_])) if (
                    name not in (*buffers, *self._parameters)
                ):
                    add(name, shape, _WIDEST_RESULT)
                case ast.Delete(names):
                    gone = {buffers.pop(name) for name in map(ast.unparse, names) if name in buffers}
                    self._events += [(index, -1) for index in gone.difference(buffers.values())]
        self._prelude = compile("\n".join(prelude), "<sizes>", "exec")
        self._sizes = [compile(size, "<sizes>", "eval") for size in sizes]
        self._peak = lru_cache(maxsize=256)(self._peak_with)

    @classmethod
    def read(cls, source: str) -> GeneratedCode | None:
        """None unless every launch is recognised."""
        tree, kernels = ast.parse(source), dict[str, set[int] | None]()
        for node in tree.body:
            match node:
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), kind), [first, *_])
                ):
                    if kind == "cpp_pybinding":
                        kernels[name] = {
                            at for at, typed in enumerate(ast.literal_eval(first)) if "const" in typed
                        }
                    elif kind == "triton":
                        kernels[name] = None
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call"]
        if len(calls) != 1:
            return None
        nodes = list(ast.walk(calls[0]))
        variables = {
            "args",
            *(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)),
        }
        for called in {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}:
            owner, dot, _ = called.partition(".")
            is_method = dot and owner in variables  # of a tensor, which the gate or a guard sees
            if not (is_method or called.removesuffix(".run") in kernels or _HARMLESS.fullmatch(called)):
                return None
        return cls(calls[0], kernels)

    def most_allocated(self, inputs: list[Any]) -> int:
        """The bytes of the buffers that are alive together, with these inputs."""
        names = dict(zip(self._parameters, inputs, strict=False))
        # Inductor's own statements, which give the symbolic sizes their values.
        exec(self._prelude, {}, names)
        return self._peak(tuple((name, value) for name, value in names.items() if type(value) is int))

    def _peak_with(self, symbols: tuple[tuple[str, int], ...]) -> int:
        names, sizes = {"prod": prod, "torch": torch, **dict(symbols)}, []
        for size in self._sizes:
            try:
                sizes.append(eval(size, names))
            except NameError:  # it depends on the data
                sizes.append(0)
        return max(accumulate(sizes[index] * sign for index, sign in self._events), default=0)


def _is_view(value: ast.expr) -> bool:
    return not isinstance(value, ast.Call) or ast.unparse(value.func) == "reinterpret_tensor"

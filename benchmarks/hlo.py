"""Parses compiled HLO text: GPU kernels with their memory traffic, and collectives."""

import collections
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("
)
_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "sort")
_CONTROL_FLOW_OPCODES = ("while", "conditional", "call")
# Flax module names and named scopes. The first match in a kernel's `op_name` is its component.
_COMPONENT = re.compile(
    r"\b(encoder|pyramid|crf|skip|casm|depth_head|image_path|boundary_decoder|refiner|"
    r"augmentation|losses|optimizer)\d*\b"
)


class Kernel(NamedTuple):
    """One kernel launch of a compiled program."""

    name: str
    op_name: str  # The JAX name stack of its source operation.
    traffic_bytes: int  # The size of its operands and results.

    @property
    def component(self) -> str:
        """The network component that the kernel belongs to, or "other"."""
        match = _COMPONENT.search(self.op_name)
        return match[1] if match else "other"


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Returns the fusions, library calls and copies of the entry computation.

    Raises:
        ValueError: If the program has control flow, whose kernels are not in that computation.
    """
    computations = _COMPUTATION.findall(hlo_text)
    bodies = {name: body for _, name, body in computations}
    (entry,) = (body for is_entry, _, body in computations if is_entry)
    sizes, kernels = {}, []
    for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(entry):
        if opcode in _CONTROL_FLOW_OPCODES:
            raise ValueError(
                f"Cannot count the kernels inside the {opcode} instruction {name}. "
                "Pass a program without control flow."
            )
        sizes[name] = count_bytes(shape)
        if opcode not in _KERNEL_OPCODES:
            continue
        # A library call's last result is its scratch space.
        written_bytes = count_bytes(re.sub(r", [su]8\[\d+\]\S*\)$", "", shape))
        read_bytes = sum(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))
        callee = re.search(r"calls=%([\w.-]+)", attributes)
        op_names = _OP_NAME.findall(attributes + (bodies[callee[1]] if callee else ""))
        op_name = next(filter(_COMPONENT.search, op_names), next(iter(op_names), ""))
        kernels.append(Kernel(name, op_name, read_bytes + written_bytes))
    return kernels


def list_collectives(hlo_text: str) -> list[tuple[str, int]]:
    """Returns the opcode and the result size in bytes of each collective operation."""
    return [(opcode, count_bytes(shape)) for shape, opcode in _COLLECTIVE.findall(hlo_text)]


def count_bytes(shape: str) -> int:
    """Returns the total size of the arrays in an HLO shape such as `(bf16[8,4], f32[])`."""
    return sum(
        math.prod(int(size) for size in dimensions.split(",") if size) * int(bits or 8) // 8
        for _, bits, dimensions in _ARRAY.findall(shape)
    )


def sum_by_component(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Returns the sum of each component's values, in descending order."""
    totals: dict[str, float] = collections.defaultdict(int)
    for component, value in values:
        totals[component] += value
    return dict(sorted(totals.items(), key=lambda item: -item[1]))

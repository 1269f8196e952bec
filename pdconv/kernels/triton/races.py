"""Finds the two races that Triton and its assembler are known to compile into Hopper code.

A Hopper GPU multiplies in the background, and reads a product's operands until the program waits
for it. Both races overwrite an operand before then. Either can pass any one run, so they are looked
for in the code.
"""

import hashlib
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import triton
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

from ..interface import KernelError


class Race(Enum):
    NONE = "has no known race"
    SHARED_MEMORY = "overwrites shared memory that a running product still reads"  # triton#6691
    REGISTERS = "overwrites registers that a running product still reads"  # triton#9433


def find_race(kernel: CompiledKernel) -> Race:
    """Inspects a kernel once, and keeps the answer beside it in Triton's cache."""
    if kernel.metadata.target.arch // 10 != 9:
        return Race.NONE
    name = f"pdconv-{hashlib.sha256(_own_source() + kernel.asm['cubin']).hexdigest()[:16]}.race"
    with suppress(OSError, ValueError):
        if path := get_cache_manager(kernel.hash).get_file(name):
            return Race(Path(path).read_text())
    race = _inspect(kernel)
    with suppress(OSError):
        get_cache_manager(kernel.hash).put(race.value, name)
    return race


@cache
def _own_source() -> bytes:
    return Path(__file__).read_bytes()


def _inspect(kernel: CompiledKernel) -> Race:
    if "ttgir" not in kernel.asm:
        raise KernelError(
            f"{kernel.name} cannot be checked for races, as Triton kept only its binary: "
            "unset TRITON_STORE_BINARY_ONLY and empty Triton's cache"
        )
    if "wgmma.mma_async" not in kernel.asm["ptx"]:
        return Race.NONE
    if overwrites_shared_memory(kernel.asm["ttgir"]):
        return Race.SHARED_MEMORY
    return Race.REGISTERS if overwrites_registers(disassemble(kernel)) else Race.NONE


def disassemble(kernel: CompiledKernel, *options: str) -> str:
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@dataclass
class _Buffer:
    """Shared memory. A loop fills its slots in turn, having filled some of them in advance."""

    depth: int  # of its allocation, in the nest of loops
    slots: int = 1
    writers: int = 0  # one for each slot filled in advance, and the loop's own

    def outlasts(self, loop_depth: int) -> bool:
        """Whether a tile stays whole while the loop's body writes the next."""
        return self.depth < loop_depth and self.writers <= self.slots


_OPERATION = re.compile(
    r"^( *)(?:(%[^\s:]+)\S* = )?((?:ttg|ttng)\.\w+|scf\.yield)(.*?)(?: : (.*))?$", re.MULTILINE
)


def overwrites_shared_memory(ttgir: str) -> bool:
    """Follows the products that are running through Triton's intermediate code for the GPU."""
    buffers: dict[str, _Buffer] = {}  # by the name of each view
    running: list[list[_Buffer]] = []
    products = 0
    for indent, result, operation, arguments, types in _OPERATION.findall(ttgir):
        names = re.findall(r"%[\w.$#-]+", arguments)
        writes = operation in ("ttg.async_copy_global_to_local", "ttg.local_store")
        # What cannot be traced to its allocation counts as made anew in every step.
        views = [buffers.get(name, _Buffer(len(indent))) for name in names]
        if operation == "ttg.local_alloc":
            slots = re.search(r"memdesc<(\d+)x\d+x\d+x", types)
            buffers[result] = _Buffer(len(indent), int(slots[1]) if slots else 1)
        elif operation.startswith("ttg.memdesc_"):
            buffers[result] = views[0]
        elif operation == "ttng.warp_group_dot":
            products += 1
            running.append(views[:2] if types.startswith("!ttg.memdesc") else views[1:2])
        elif operation == "ttng.warp_group_dot_wait":
            pending = int(re.findall(r"pendings = (\d+)", arguments)[0])
            running = running[-pending:] if pending else []
        elif writes:
            views[1].writers += 1
        if writes or operation == "scf.yield":
            operands = [buffer for product in running for buffer in product]
            if not all(buffer.outlasts(len(indent)) for buffer in operands):
                return True
    _require_products(products, "intermediate code")
    return False


_INSTRUCTION = re.compile(r"^(\S+):$|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.MULTILINE)
_PRODUCT = re.compile(r"GMMA\S* R\w+, (?:R(\d+)\b)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
# A wider result is aligned to its width, so its first register tells which four it lies in.
_RESULT = re.compile(r"(?:@\S+ )?\S+ (?:P\w, )?R(\d+)")
_OPERAND_REGISTERS = 4
# More groups of products than any wait leaves running.
_MOST_GROUPS = 64


def overwrites_registers(sass: str) -> bool:
    """Follows every path from each product whose first operand is in registers, up to its wait."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for label, instruction in _INSTRUCTION.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    products = {i: found[1] for i, line in enumerate(code) if (found := _PRODUCT.search(line))}
    _require_products(len(products), "machine code")
    return any(
        0 <= int(result[1]) - int(operand) < _OPERAND_REGISTERS
        for start, operand in products.items()
        if operand
        for instruction in _while_running(code, labels, start)
        if (result := _RESULT.match(instruction))
    )


def _while_running(code: list[str], labels: dict[str, int], start: int) -> Iterator[str]:
    """The instructions that can be reached before the product at `start` has been waited for.

    A product marked "gsb0" closes a group, and a wait lets so many of the latest groups run on.
    """
    todo = [(start, 0)]
    seen = set(todo)
    while todo:
        index, groups = todo.pop()
        instruction = code[index]
        wait = _WAIT.match(instruction)
        if wait and groups > int(wait[1], 0):
            continue
        yield instruction
        if "GMMA" in instruction and "gsb0" in instruction and not instruction.startswith("@"):
            groups = min(groups + 1, _MOST_GROUPS)
        following = [] if re.match(r"BRA `|EXIT$|RET\b", instruction) else [index + 1]
        if re.search(r"\b(BR[AX]|CALL)\b", instruction):
            words = re.findall(r"[\w.$]+", instruction)
            following += [labels[word] for word in words if word in labels]
        states = {(place, groups) for place in following if place < len(code)} - seen
        seen |= states
        todo += states


def _require_products(count: int, code: str) -> None:
    """Code in a form that is new to us must not pass for clean."""
    if not count:
        raise KernelError(
            f"pdconv cannot read the {code} of Triton {triton.__version__} to check it for races"
        )

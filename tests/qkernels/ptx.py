"""The few PTX instructions that the decoders use, on arrays of registers, as NVIDIA's ISA manual defines them."""

import numpy as np
import torch


def prmt(first, second, selector):
    both, result = first.astype(np.uint64) | second.astype(np.uint64) << 32, 0
    for place in range(4):
        nibble = (selector >> 4 * place & 15).astype(np.uint64)
        byte = both >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def on_pairs(dtype, function):
    def run(*registers):
        halves = (torch.from_numpy(each.copy()).view(dtype).double() for each in registers)
        return function(*halves).to(dtype).view(torch.uint32).numpy()

    return run


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "add.f16x2": on_pairs(torch.float16, torch.add),
    "fma.rn.bf16x2": on_pairs(torch.bfloat16, lambda a, b, c: a * b + c),
}


def evaluate(text, *operands):
    """Return $0 for these flat uint32 arrays of $1, $2 and so on."""
    registers = {f"${place}": operand for place, operand in enumerate(operands, 1)}
    for statement in filter(None, map(str.strip, text.strip("{ }").split(";"))):
        operation, result, *sources = statement.replace(",", " ").split()
        if operation != ".reg":
            values = (np.full_like(operands[0], int(s, 0)) if s[0].isdigit() else registers[s] for s in sources)
            registers[result] = INSTRUCTIONS[operation](*values).astype(np.uint32)
    return registers["$0"]

"""Makes Python objects of what compiled code yields. Each function returns a new reference, or 0 with an exception."""

from __future__ import annotations

from tegula.runtime.native.memory import HEADER, Block, release
from tegula.runtime.native.objects import (
    DLPACK_CPU,
    WRITEABLE,
    DLManaged,
    DLTensor,
    Object,
    call_python,
    items_of,
    new_reference,
)
from tegula.runtime.native.subset import WORD, Words, c, c_int, call, call_with_float, stack
from tegula.runtime.native.tables import (
    BOOL,
    CONSTANT,
    FLOAT,
    HOST,
    INT,
    TENSOR,
    UNSIGNED,
    YIELDED,
    Context,
    Node,
    borrow_at,
)


def release_capsule(capsule: int) -> None:
    release(Block(c.PyCapsule_GetPointer(capsule, 0)))


def release_managed(managed: DLManaged) -> None:
    release(Block(managed.owner))
    c.free(managed)


def find_strides(node: Node, words: Words[int], strides: Words[int], step: int) -> None:
    """Those of a row-major tensor, but that the low bits of its address may name an axis that lies innermost."""
    inner = (words[0] & HEADER - 1) - 1
    if inner >= 0:
        strides[inner] = step
        step *= max(words[1 + inner], 1)
    for back in range(1, node.size + 1):
        if node.size - back != inner:
            strides[node.size - back] = step
            step *= max(words[1 + node.size - back], 1)


def new_array(node: Node, words: Words[int]) -> int:
    address = words[0] & -HEADER
    strides = Words[int](stack(node.size))
    find_strides(node, words, strides, node.item_size)
    block = Block(address - HEADER)
    base = c.PyCapsule_New(block, 0, release_capsule)
    if not base:
        return 0
    block.references += 1
    dtype = new_reference(node.object)
    array = call(HOST.new_array, HOST.array_type, dtype, node.size, words + WORD, strides, address, WRITEABLE, 0)
    if array:
        call(HOST.set_base, array, base)
    else:
        c.Py_DecRef(base)
    return array


def new_torch_tensor(node: Node, words: Words[int]) -> int:
    made = Words[int](stack(1))
    if not HOST.torch_wrap or not node.dlpack_type:
        array = new_array(node, words)
        made[0] = call_python(HOST.to_torch, 2, array, node.pattern, 0) if array else 0
        c.Py_DecRef(array)
        return made[0]
    managed = DLManaged(c.malloc(DLManaged.SIZE + DLTensor.SIZE + 2 * node.size * WORD))
    if not managed:
        return int(c.PyErr_NoMemory())
    managed.version = 1
    managed.owner = (words[0] & -HEADER) - HEADER
    managed.deleter = release_managed  # type: ignore[assignment]
    managed.flags = 0
    Block(managed.owner).references += 1
    tensor = DLTensor(managed + DLManaged.SIZE)
    tensor.data = words[0] & -HEADER
    tensor.device = DLPACK_CPU
    tensor.element = node.size + (node.dlpack_type << 32)
    tensor.shape = Words[int](tensor + DLTensor.SIZE)
    tensor.strides = Words[int](tensor.shape + node.size * WORD)
    tensor.offset = 0
    for axis in range(node.size):
        tensor.shape[axis] = words[1 + axis]
    find_strides(node, words, tensor.strides, 1)
    return 0 if c_int(call(HOST.torch_wrap, managed, made)) else made[0]


def new_yielded(node: Node, words: Words[int], as_torch: int) -> int:
    if node.kind == BOOL:
        return int(c.PyBool_FromLong(words[0]))
    if node.kind == INT:
        return int(c.PyLong_FromLongLong(words[0]))
    if node.kind == UNSIGNED:
        return int(c.PyLong_FromUnsignedLongLong(words[0]))
    if node.kind == FLOAT:
        return int(call_with_float(c.PyFloat_FromDouble, words[0]))
    return new_torch_tensor(node, words) if as_torch else new_array(node, words)


def assemble(context: Context, node: Node, yielded: Words[int]) -> int:
    if node.kind == CONSTANT:
        return new_reference(node.object)
    if node.kind == YIELDED:
        return new_reference(yielded[node.slot])
    if node.kind == TENSOR:
        return new_reference(borrow_at(context, node.slot).object)
    parts = int(c.PyTuple_New(node.size))
    part = node.first
    for position in range(node.size if parts else 0):
        item = assemble(context, part, yielded)
        if not item:
            c.Py_DecRef(parts)
            return 0
        items_of(parts)[position] = item
        part = part.following
    if not parts or not node.object:
        return parts
    whole = call_python(node.object, 1, parts, 0, 0)
    c.Py_DecRef(parts)
    return whole


def result_of(context: Context) -> int:
    """Makes the yielded objects that do not exist yet, and then the result. The caller releases the former."""
    variant = context.variant
    yielded = Words[int](context.frame + variant.objects_at)
    node = variant.yields
    as_torch = 0
    if node and HOST.torch_type and variant.leader >= 0:
        as_torch = c_int(c.PyType_IsSubtype(Object(borrow_at(context, variant.leader).object).type, HOST.torch_type))
    count = 0
    while node:
        if not yielded[count]:
            words = Words[int](context.frame + variant.words_at + node.slot * WORD)
            yielded[count] = new_yielded(node, words, as_torch)
        if not yielded[count]:
            return 0
        count += 1
        node = node.following
    return assemble(context, variant.result, yielded)

"""Checks arguments against patterns, and fills the record. Each `match` returns whether the value fits."""

from __future__ import annotations

from tegula.runtime.native.objects import (
    DLPACK_CPU,
    EQUAL,
    WRITEABLE,
    Array,
    DLTensor,
    Object,
    call_python,
    fail,
    new_reference,
)
from tegula.runtime.native.subset import WORD, Words, add32, bit_length, c, c_int, call, float_bits, stack
from tegula.runtime.native.tables import (
    BOOL,
    CONSTANT,
    FLOAT,
    HAS_CLASS,
    HOST,
    INT,
    TENSOR,
    TWIN,
    Borrow,
    Check,
    Context,
    Node,
    Variant,
    borrow_at,
)
from tegula.types import limits


def converted(context: Context, node: Node, value: int) -> int:
    """What Python makes of an unusual value: a new reference, or 0 if it does not fit."""
    if value == c._Py_NoneStruct or not node.pattern:
        return 0
    address = c.PyLong_FromLongLong(context)
    result = call_python(HOST.convert, 3, node.pattern, value, address) if address else 0
    c.Py_DecRef(address)
    if not result:
        fail(context)
    if result == c._Py_NoneStruct:
        c.Py_DecRef(result)
        return 0
    return result


def surely_distinct(rank: int, shape: Words[int], strides: Words[int], item_size: int) -> int:
    """Whether each axis steps over all that the axes with smaller strides span."""
    for axis in range(rank):
        span = item_size
        for other in range(rank):
            if other != axis and abs(strides[other]) <= abs(strides[axis]):
                span += (shape[other] - 1) * abs(strides[other])
        if shape[axis] > 1 and abs(strides[axis]) < span:
            return 0
    return 1


def lay_out(context: Context, node: Node, address: int, shape: Words[int], steps: Words[int], scale: int) -> int:
    """Writes a tensor to the record, with its strides as `TensorInfo` has them, and notes the range that it spans."""
    words = Words[int](context.frame + node.slot * WORD)
    strides = Words[int](words + (1 + node.size) * WORD)
    empty = 0
    for axis in range(node.size):
        words[1 + axis] = shape[axis]
        empty |= shape[axis] == 0
        if shape[axis] > limits.EXTENT:
            return 0
    words[0] = 0 if empty else address
    low = address
    high = address + node.item_size
    around = node.item_size
    dense = node.item_size
    offsets = address
    period = 0
    reach = 0
    axis = node.size
    while axis:
        axis -= 1
        strides[axis] = around if empty or shape[axis] == 1 else steps[axis] * scale
        around = strides[axis] * shape[axis]
        dense *= shape[axis]
        offsets |= strides[axis]
        low += min(around - strides[axis], 0)
        high += max(around - strides[axis], 0)
        if shape[axis] > 1 and abs(strides[axis]) > period:
            period = abs(strides[axis])
            reach = abs(around - strides[axis])
    borrow = borrow_at(context, context.held - 1)
    borrow.low = low
    borrow.high = 0 if empty else high
    borrow.period = period
    borrow.width = high - low - reach
    borrow.movable = Words[int](0 if node.mutable or high - low != dense or context.variant.gpu else words)
    if node.mutable and not empty and not surely_distinct(node.size, shape, strides, node.item_size):
        context.suspect = 1
    return empty or (address and not (context.variant.gpu and offsets & (node.item_size - 1)))


def match_array(context: Context, node: Node, array: Array) -> int:
    if c_int(array.rank) != node.size or (node.mutable and not array.flags & WRITEABLE):
        return 0
    if array.dtype != node.object and not call(HOST.same_dtype, array.dtype, node.object) & 0xFF:
        return 0
    return lay_out(context, node, array.data, array.shape, array.strides, 1)


def torch_impl(value: int) -> int:
    """The C++ object of a dense torch tensor on the CPU or a GPU, with no lazy sign or other wrapping; or 0."""
    if not HOST.torch_view or (Object(value).type != HOST.torch_type and Object(value).type != HOST.parameter_type):
        return 0
    impl = Words[int](value + HOST.impl_at)[0]
    return 0 if Words[int](impl + HOST.keys_at)[0] & ~HOST.plain_keys else impl


def match_torch(context: Context, node: Node, value: int) -> int:
    tensor = DLTensor(stack(DLTensor.SIZE // WORD))
    if c_int(call(HOST.torch_view, value, tensor)):
        c.PyErr_Clear()
        return 0
    if tensor.element != node.size + (node.dlpack_type << 32):
        return 0
    if (DLPACK_CPU if c_int(tensor.device) == DLPACK_CPU else tensor.device) != context.variant.place:
        return 0
    address = tensor.data + tensor.offset if tensor.data else 0
    return lay_out(context, node, address, tensor.shape, tensor.strides, node.item_size)


def is_on_default_stream(context: Context) -> int:
    """Whether a call on a GPU is led by one of Tegula's own arrays, and names no stream."""
    names_one = context.resources and context.resources.has_stream
    return context.variant.leader_type == HOST.device_array_type and not names_one


def match_device_array(context: Context, node: Node, borrow: Borrow) -> int:
    borrow.view = c.PyObject_GetAttr(borrow.object, HOST.view_name)
    place = c.PyObject_GetAttr(borrow.object, HOST.place_name) if borrow.view else 0
    if not place:
        fail(context)
        return 0
    is_here = c.PyLong_AsLongLong(place) == context.variant.place
    c.Py_DecRef(place)
    return is_here and match_array(context, node, Array(borrow.view))


def match_tensor(context: Context, node: Node, value: int) -> int:
    borrow = borrow_at(context, context.held)
    context.held += 1
    borrow.object = new_reference(value)
    borrow.view = 0
    if Object(value).type == HOST.array_type:
        return context.variant.place == DLPACK_CPU and match_array(context, node, Array(value))
    if node.dlpack_type and torch_impl(value):
        return match_torch(context, node, value)
    if Object(value).type == HOST.device_array_type and is_on_default_stream(context):
        return match_device_array(context, node, borrow)
    borrow.view = converted(context, node, value)
    return borrow.view and match_array(context, node, Array(borrow.view))


def match_scalar(context: Context, node: Node, value: Object) -> int:
    overflow = Words[int](stack(1))
    overflow[0] = 0
    if value.type == c.PyFloat_Type:
        kind = FLOAT
        word = value.content
    elif value.type == c.PyLong_Type or value.type == c.PyBool_Type:
        kind = INT if value.type == c.PyLong_Type else BOOL
        word = c.PyLong_AsLongLongAndOverflow(value, overflow)
        word = float_bits(word) if node.kind == FLOAT else word
    else:
        return match_converted_scalar(context, node, value)
    if overflow[0]:
        return match_converted_scalar(context, node, value)
    Words[int](context.frame)[node.slot] = word
    return kind == node.kind or (node.widens and kind < node.kind)


def match_converted_scalar(context: Context, node: Node, value: int) -> int:
    number = converted(context, node, value)
    fits = number and match_scalar(context, node, Object(number))
    c.Py_DecRef(number)
    return fits


def match_equal(context: Context, node: Node, value: Object) -> int:
    if value.type != Object(node.object).type:
        return 0
    if value.type == c.PyFloat_Type:
        return value.content == Object(node.object).content
    if value.type == c.PyLong_Type or value.type == c.PyUnicode_Type or value.type == c.PyMethod_Type:
        return int(c_int(c.PyObject_RichCompareBool(value, node.object, EQUAL)) == 1)
    same = converted(context, node, value)
    c.Py_DecRef(same)
    return same != 0


def match_parts(context: Context, node: Node, whole: int) -> int:
    """Fetches and matches a list of parts, or of captured values."""
    while node:
        holder = node.holder if node.holder else whole
        value = c.PyObject_GetItem(holder, node.key) if node.is_item else c.PyObject_GetAttr(holder, node.key)
        if not value:
            if c_int(c.PyErr_ExceptionMatches(Words[int](c.PyExc_Exception)[0])):
                c.PyErr_Clear()  # tracing again will say what is wrong
            else:
                fail(context)
            return 0
        fits = match(context, node, Object(value))
        c.Py_DecRef(value)
        if not fits:
            return 0
        node = node.following
    return 1


def match(context: Context, node: Node, value: Object) -> int:
    if node.kind == CONSTANT:
        return value == node.object or match_equal(context, node, value)
    if node.kind == TENSOR:
        return match_tensor(context, node, value)
    if node.kind <= FLOAT:
        return match_scalar(context, node, value)
    if value.type != node.object or (node.size >= 0 and value.content != node.size):
        return 0
    return match_parts(context, node.first, value)


def size_class(size: int) -> int:
    """Sizes that round up to one power of two are of one class. Python uses this too."""
    return bit_length(size - 1) + 1 if size else 0


def first_position(values: Words[int], value: int) -> int:
    position = 0
    while values[position] != value:
        position += 1
    return position


def match_call(context: Context, variant: Variant, values: Words[int]) -> int:
    node = variant.parameters
    at = 0
    while node:
        if node.kind == TWIN:
            fits = int(first_position(values, values[at]) == node.slot)
        else:
            is_twin = variant.tells_twins and node.kind == TENSOR and first_position(values, values[at]) != at
            fits = not is_twin and match(context, node, Object(values[at]))
        if not fits:
            return 0
        node = node.following
        at += 1
    if not match_parts(context, variant.captures, 0):
        return 0
    if variant.leader_type:
        leader = Object(borrow_at(context, variant.leader).object)
        if leader.type != variant.leader_type and not c_int(c.PyType_IsSubtype(leader.type, variant.leader_type)):
            return 0
    record = Words[int](context.frame)
    for position in range(variant.check_count):
        check = Check(variant.checks + position * Check.SIZE)
        word = size_class(record[check.slot]) if check.other == HAS_CLASS else record[check.slot]
        if word != (check.value if check.other < 0 else record[check.other]):
            return 0
    return 1


def mark_written(context: Context, variant: Variant) -> None:
    """Tells autograd that the `Mut` tensors have changed."""
    for position in range(variant.mutable_count):
        impl = torch_impl(borrow_at(context, variant.mutables[position]).object)
        counter = Words[int](impl + HOST.counter_at)[0] if impl else 0
        if counter:
            add32(counter + HOST.version_at, 1)

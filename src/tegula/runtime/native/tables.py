"""What Python tells the binder. A field that holds a Python object borrows it from whoever built the table."""

from __future__ import annotations

from tegula.runtime.native.memory import Call
from tegula.runtime.native.subset import Struct, Words, static

BOOL, INT, FLOAT, UNSIGNED, TENSOR, CONSTANT, CONTAINER, YIELDED, TWIN = range(9)
EQUALS, HAS_CLASS = -1, -2


class Node(Struct):
    """A pattern, for an argument or for a result."""

    kind: int
    following: Node
    first: Node  # a container's first part
    object: int  # the constant, or the NumPy dtype; a container's type, or in a result what makes it from a tuple
    size: int  # a tensor's rank, or a container's length; -1 if that needs no check
    slot: int  # in the record or the yielded words; in a result, among the borrows or the yielded objects
    item_size: int
    dlpack_type: int
    mutable: int
    widens: int  # whether narrower kinds of scalar will do
    pattern: int  # for `Host.convert`; 0 if only this very object will do; of a yielded tensor, its `DType`
    holder: int  # of a captured value
    key: int  # of a part, or of a captured value
    is_item: int


class Borrow(Struct):
    """A tensor that takes part in a call."""

    object: int
    view: int  # keeps the memory alive if the object needed converting
    low: int
    high: int
    movable: Words[int]  # its address in the record, if it is read-only and fills its range
    period: int  # its largest stride, or 0 if that is not known
    width: int  # of the part of each period that it lies in


class Check(Struct):
    """A word of the record that must equal another. `other` may also be `EQUALS` or `HAS_CLASS`, with a `value`."""

    slot: int
    other: int
    value: int


class Variant(Struct):
    """Compiled code, and the calls that it serves. A call's frame is its record, its borrows and its results."""

    plan: int
    entry: int
    execute: int  # native: enters the code, given the context and this
    gpu: int  # a `Launcher`, if the code runs on a GPU
    place: int  # DLPack's device for the tensors: its kind, plus its number << 32
    home: int  # that for the workspace, which differs if the tensors are staged
    leader_type: int  # if it matters
    parameters: Node
    tells_twins: int  # whether a tensor that is passed twice fits only a `TWIN`
    captures: Node
    checks: int
    check_count: int
    template: int  # the start of a frame, with what `bind` has filled in
    template_size: int
    borrows_at: int
    words_at: int
    objects_at: int
    object_count: int
    slots_at: int  # where each scratch slot ends in the workspace
    slot_count: int
    host_slots: int  # the others are those of each thread
    frame_size: int
    passed: int  # the borrows that each call fills in; those that are bound follow them
    borrowed: int
    mutables: Words[int]  # positions among the borrows
    mutable_count: int
    tangled: int  # whether the bound tensors overlap one another
    leader: int  # the borrow whose framework the results take, or -1
    yields: Node
    result: Node
    separate: int  # Python: applies the rules for overlap to a context, and returns the copies that it made
    report: int  # Python: prints or raises, given a site and the address of its words
    watch: int  # Python: tells autograd of a call, given its context
    refuse: int  # Python: raises, given a context whose workspace will not do, and the bytes that it needs


class Resources(Struct):
    """A `Handle`."""

    measures: int  # whether the call is only to say how much workspace it needs
    has_stream: int
    stream: int
    place: int  # of the workspace; 0 if there is none
    low: int
    high: int


class Signature(Struct):
    count: int
    positional: int
    gathers: int  # whether `*args` follows the positional parameters
    names: Words[int]  # 0 where there is none
    defaults: Words[int]
    variants: int  # a list, with the last one used at the front
    profiled: int  # another, for the calls under a profile
    slow_path: int


class Context(Call):
    """The `context` of the ABI. One is kept for each call that has been under way at the same time."""

    spare: Context
    variant: Variant
    frame: int
    frame_size: int
    held: int  # borrows that own their objects
    suspect: int  # whether tensors may overlap
    error_type: int
    error: int
    traceback: int
    resources: Resources  # or 0
    workspace: int  # its aligned start, or 0
    room: int  # where in that the next copy of an argument goes, or 0
    stream: int
    queue: int  # on a GPU, the call's `Queue`
    visit: int  # on a GPU, what Python holds for this call, or 0


class Host(Struct):
    """What differs from process to process."""

    contexts: Context  # idle ones; the GIL guards them
    main_thread: int  # which alone runs Python's handlers of signals
    missed: int  # returned in place of a result when no variant serves a call
    convert: int  # Python: a value in the form that a pattern takes natively, or `None`
    to_torch: int  # Python: a torch tensor over an array
    handle_name: int
    handle_type: int
    table_name: int  # of the attribute that holds a handle's table
    device_array_type: int  # Tegula's own; 0 until a GPU is used
    view_name: int  # of its attributes
    place_name: int
    array_type: int
    new_array: int
    set_base: int
    same_dtype: int
    torch_type: int
    parameter_type: int
    is_grad_enabled: int
    requires_grad_name: int
    forward_mode: int  # the names of torch's module for it
    level_name: int
    torch_view: int  # this and what follows are 0 unless torch's tensors can be read natively
    torch_wrap: int
    torch_stream: int
    impl_at: int  # where a Python tensor holds its C++ object
    keys_at: int  # where that holds its dispatch keys
    plain_keys: int
    autograd_at: int  # where it points to what autograd knows of it, if anything
    counter_at: int  # where it points to its version counter
    version_at: int  # where that holds the version


HOST = static(Host)


def borrow_at(context: Context, position: int) -> Borrow:
    return Borrow(context.frame + context.variant.borrows_at + position * Borrow.SIZE)

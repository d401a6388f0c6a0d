"""Python's part in a call on a GPU. Most calls on torch's tensors need none."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tegula.runtime import borrows, tensors
from tegula.runtime.borrows import ALIGNMENT
from tegula.runtime.calls import locate, located, views_in
from tegula.runtime.gpu import queues, reports
from tegula.runtime.gpu.arrays import DeviceArray
from tegula.runtime.gpu.devices import LEGACY_STREAM, Device, refuse_after_fork
from tegula.runtime.gpu.frameworks import framework_of
from tegula.runtime.gpu.queues import Queue
from tegula.runtime.native import gpu_tables
from tegula.runtime.native.gpu_calls import NOWHERE, SCRATCH_KEPT
from tegula.runtime.native.overlap import room_for_copy
from tegula.runtime.native.subset import Words
from tegula.runtime.native.tables import Borrow, Context, Resources, Variant
from tegula.runtime.tensors import NDArray
from tegula.types.errors import DeviceError, ResourceError

if TYPE_CHECKING:
    from tegula.runtime.gpu.launchers import Launcher


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def _handed_over(value: object) -> int:
    """A new reference, for native code to release."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


def visit_of(address: int) -> Visit:
    context = Context(address)
    if not context.visit:
        context.visit = _handed_over(Visit(context))
    return _object_at(context.visit)  # type: ignore[no-any-return]


def callback(name: str) -> Callable[[int, int, int], int | None]:
    """A method of `Visit`, as native code calls it."""
    method = getattr(Visit, name)
    count = method.__code__.co_argcount - 1

    def function(context: int, *args: int) -> Any:
        visit = visit_of(context)
        with located(visit.launcher.program):
            return method(visit, *args[:count])

    return function


class Visit:
    def __init__(self, context: Context) -> None:
        refuse_after_fork()
        self._context, self._variant = context, Variant(context.variant)
        self.launcher: Launcher = _object_at(gpu_tables.Launcher(self._variant.gpu).object)
        self._gpu: Device = self.launcher.gpu
        self._framework = self.launcher.framework
        if context.resources and Resources(context.resources).has_stream:
            context.stream = Resources(context.resources).stream
        else:
            context.stream = self._framework.current_stream(self._gpu.ordinal) if self._framework else LEGACY_STREAM
        self.stream = context.stream
        self._temporary: list[int] = []  # freed when the call ends
        self._in_use: list[Any] = []  # must live until the device has done
        if self.launcher.bound and self._framework and not self._framework.frees_in_order(self.stream):
            self._in_use.append(self.launcher.bound)
        self._results: dict[int, Any] = {}
        self._downloads: list[tuple[NDArray, int]] = []  # an array of the host, and the address of its span's copy

    @property
    def _queue(self) -> Queue:
        return queues.everywhere[self._context.queue]

    def borrow(self, value: Any) -> NDArray | None:
        """A view of an argument, which is ready in the order of this call's stream."""
        view = tensors.as_array(value, self.stream)
        if view is not None and not framework_of(value).frees_in_order(self.stream):
            self._in_use.append(view)
        return view

    def begin(self) -> None:
        """Just chooses the stream."""

    def check(self) -> None:
        reports.raise_failures()

    def open_queue(self, capturing: int, stream_id: int) -> int:
        found = self.launcher.queues
        return (found.for_capture(self.stream) if capturing else found.for_stream(self.stream, stream_id)).table

    def collect(self) -> None:
        reports.collect(self._queue, self.launcher.sites)

    def refuse_to_wait(self) -> None:
        if self.launcher.stages:
            message, hint = "copies tensors from the host", "pass tensors that are on the GPU"
        else:
            message, hint = "waits for the GPU, to print or for a number or a size", "store numbers in a Mut tensor"
        raise DeviceError(f"a CUDA graph cannot capture this call, which {message}", hint)

    def complain(self, status: int) -> None:
        raise self._gpu.cuda.error(status, f"a call on GPU {self._gpu.ordinal}")

    def _obtain(self, size: int) -> int:
        """Memory from the pool, or 0. Rather than fail, it waits for the device and takes back what is idle."""
        if self._queue.table.captured:
            return self._gpu.allocate(size, None)
        if not (address := self._gpu.allocate(size, self.stream)) and 0 <= size <= self._gpu.capacity:
            self._gpu.synchronize()
            self.launcher.queues.reclaim()
            if self._framework:
                self._framework.empty_cache()
            address = self._gpu.allocate(size, self.stream)
        return address

    def grow(self, number: int, size: int) -> int:
        """Gives a slot more memory. Launches that have been put off may still use the old."""
        table, slot = self._queue.table, self._queue.slot(number)
        size = -(-max(size, 1) >> (step := max(size.bit_length() - 4, 8))) << step
        if address := self._obtain(size):
            self._temporary += [slot.address] * bool(slot.address)
            table.scratch += size - slot.size
            slot.address, slot.size = address, size
        return address

    def prepare(self, tangled: int) -> None:
        """Applies the rules for overlap, and copies the host's tensors to the device."""
        launcher, record = self.launcher, Words[int](self._context.frame)
        if launcher.stages and self._queue.table.captured:
            self.refuse_to_wait()
        arrays = views_in(record, launcher.tensors, None if launcher.stages else self._gpu.ordinal)
        endangered = borrows.endangered(arrays, functools.partial(locate, launcher.program)) if tangled else ()
        if not launcher.stages:
            for tensor in endangered:
                record[tensor.slot] = self._copy("cuMemcpyDtoDAsync", arrays[tensor])
            return
        for tensor, array in arrays.items():  # each has a copy of its own, so none can overlap another
            record[tensor.slot] = self._copy("cuMemcpyHtoDAsync", array) if array.size else 0
            if tensor.mutable and array.size:
                self._downloads.append((array, record[tensor.slot] - array.ctypes.data + borrows.span(array)[0]))

    def _copy(self, how: str, view: NDArray) -> int:
        """The address of a copy on the device, with the same strides and alignment."""
        low, high = borrows.span(view)
        if not (start := room_for_copy(self._context, low, high)):
            if not (block := self._obtain(high - low + low % ALIGNMENT)):
                message = f"GPU {self._gpu.ordinal} does not have {high - low} bytes free to copy an argument"
                raise ResourceError(message)
            self._temporary.append(block)
            start = block + low % ALIGNMENT
        self._gpu.call(how, start, low, high - low, self.stream)
        return start + int(view.ctypes.data) - low

    def allocate(self, position: int, sizes: int) -> int:
        dtype, rank = self.launcher.yields[position]
        shape = [Words[int](sizes)[axis] for axis in range(rank)]
        size, framework = math.prod(shape) * dtype.size, self._framework
        if min(shape, default=0) < 0 or size > self._gpu.capacity:
            return 0
        if framework and framework.allocates:
            if (made := framework.empty(self._gpu.ordinal, self.stream, dtype, shape)) is None:
                return 0
            self._results[position] = made[0]
            return made[1] or NOWHERE
        if not (address := self._obtain(size)):
            return 0
        if framework:
            self._results[position] = array = DeviceArray(self._gpu, address, dtype, shape)
            self._in_use += [array] * (self.stream != LEGACY_STREAM)
        else:
            self._temporary.append(address)
            self._results[position] = host = np.empty(shape, dtype.numpy)
            self._downloads += [(host, address)] * bool(size)
        return address

    def finish(self) -> None:
        """Hands the results over, unless the call has failed, and gives back what the call has used."""
        queue = self._queue
        try:
            if not self._context.failed:
                self._download()
                made = Words[int](self._context.frame + self._variant.objects_at)
                for position, result in self._results.items():
                    made[position] = _handed_over(self._exported(position, result))
        finally:
            if queue.table.captured:
                queue.addresses += self._temporary
                queue.kept += self._in_use
            else:
                for address in self._temporary + (queue.vacate() if queue.table.scratch > SCRATCH_KEPT else []):
                    self._gpu.free(address, self.stream)
                if self._in_use:
                    self._gpu.keep(self.stream, self._in_use)
                if queue.borrowed:
                    self._gpu.call("cuEventRecord", queue.event, self.stream)

    def _download(self) -> None:
        """An array with gaps goes by way of a copy, since another argument or another thread may own the gaps."""
        copies = []
        for array, address in self._downloads:
            low, high = borrows.span(array)
            if (size := high - low) != array.nbytes:
                copies.append((array, copy := borrows.like(array)))
                low = borrows.span(copy)[0]
            self._gpu.call("cuMemcpyDtoHAsync", low, address, size, self.stream)
        if self._downloads:
            self._gpu.call("cuStreamSynchronize", self.stream)
        for array, copy in copies:
            array[...] = copy

    def _exported(self, position: int, result: Any) -> Any:
        if self._framework:
            return result if self._framework.allocates else self._framework.export(self._gpu, self.stream, result)
        variant = self._variant
        leader = Borrow(self._context.frame + variant.borrows_at + variant.leader * Borrow.SIZE)
        if variant.leader >= 0 and tensors.is_torch(_object_at(leader.object)):
            return tensors.to_torch(result, self.launcher.yields[position][0])
        return result

"""The entry points. Each takes the words that C passed, and raises `Refused` in place of returning an error."""

import collections
import contextlib
import ctypes
import itertools
import re
import threading
import time
from types import SimpleNamespace

import emulator
from cuda.bindings import driver as cu

from .state import PROCESSORS, Capture, Context, Function, Refused, Stream, copy_of, require

_NO_INIT = {"cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"}
_UNSAFE = {"cuMemHostAlloc", "cuMemPoolCreate", "cuMemPoolSetAttribute", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"}
_UNSAFE |= {
    "cuEventSynchronize",
    "cuStreamSynchronize",
    "cuEventQuery",
    "cuModuleLoadDataEx",
    "cuGraphInstantiateWithFlags",
}
_ITEM_SIZES = {"UINT8": 1, "UINT16": 2, "UINT32": 4, "UINT64": 8}


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _array(address, count, kind=ctypes.c_uint64):
    return list((kind * count).from_address(address))


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)


class Driver:
    """`calls` counts each entry point's uses, and `loaded` has the PTX of the last modules."""

    def __init__(self, archs, version):
        self.version, self.contexts = version, [Context(*pair) for pair in enumerate(archs)]
        self.calls, self.loaded = collections.Counter(), collections.deque(maxlen=8)
        self.reasons, self.entry_points = {}, {}
        self.lock, self.thread, self.clock = threading.RLock(), _Thread(), time.perf_counter
        self._objects, self._handles, self._capturing, self._started = {}, itertools.count(1 << 40, 64), [], False

    def enter(self, name, args):
        with self.lock:
            self.calls[name] += 1
            require(self._started or name in _NO_INIT, "NOT_INITIALIZED")
            if name in _UNSAFE and self.thread.mode != cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED:
                self._spoil(self._capturing, name)
            getattr(self, name)(*args)

    # What a test, or its framework, does.

    def handle(self, value):
        self._objects[number := next(self._handles)] = value
        return number

    def new_stream(self, ordinal=0, blocking=False):
        return self.handle(Stream(self.contexts[ordinal], blocking))

    def stream(self, handle, ordinal=0):
        return self.contexts[ordinal].legacy if handle in (0, 1) else self._objects[handle]

    @contextlib.contextmanager
    def capture(self, handle):
        """Captures a stream, in the global mode."""
        (stream := self.stream(handle)).capture = graph = Capture()
        self._capturing.append(stream)
        try:
            yield graph
        finally:
            self._capturing.remove(stream)
            stream.capture = None
            assert graph.valid, "the capture has been invalidated"

    # The rules.

    def _spoil(self, streams, what):
        for stream in streams:
            stream.capture.valid = False
        require(not streams, "STREAM_CAPTURE_UNSUPPORTED", f"{what} during a capture")

    @property
    def _context(self):
        require(self.thread.contexts, "INVALID_CONTEXT", "no context is current")
        return self.thread.contexts[-1]

    def _get(self, handle, kind):
        """An object of the current context."""
        require(isinstance(value := self._objects.get(handle), kind), "INVALID_HANDLE", f"not a {kind.__name__}")
        require(getattr(value, "context", self._context) is self._context, "INVALID_HANDLE", "of another context")
        return value

    def _stream(self, handle, cannot_capture=None, only_asks=False):
        if handle in (0, 1):
            blocking = [each for each in self._capturing if each.blocking and each.context is self._context]
            require(not (blocking and only_asks), "STREAM_CAPTURE_IMPLICIT")
            self._spoil(blocking, "using the default stream")
            return self._context.legacy
        stream = self._get(handle, Stream)
        self._spoil([stream] if stream.capture and cannot_capture else [], cannot_capture)
        return stream

    # Devices and contexts.

    def cuInit(self, flags):
        require(self.contexts, "NO_DEVICE", "no CUDA-capable device is detected")
        self._started = True

    def cuDriverGetVersion(self, out):
        _put(out, self.version, ctypes.c_int)

    def cuGetErrorName(self, status, out):
        name = self.reasons.setdefault(-status, ctypes.create_string_buffer(cu.CUresult(status).name.encode()))
        _put(out, ctypes.addressof(name))

    def cuGetErrorString(self, status, out):
        _put(out, ctypes.addressof(self.reasons.setdefault(status, ctypes.create_string_buffer(b"no reason"))))

    def cuDeviceGetCount(self, out):
        _put(out, len(self.contexts), ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        require(ordinal < len(self.contexts), "INVALID_DEVICE")
        _put(out, ordinal, ctypes.c_int)

    def cuDeviceGetAttribute(self, out, attribute, device):
        context, name = (
            self.contexts[device],
            cu.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_"),
        )
        major, minor = divmod(int(context.arch[3:]), 10)
        known = {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": PROCESSORS,
            "L2_CACHE_SIZE": 1 << 16,
        }
        is_shared = name == "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        _put(out, context.device.shared_limit if is_shared else known[name], ctypes.c_int)

    def cuDeviceGetName(self, out, size, device):
        (ctypes.c_char * size).from_address(out).value = f"Emulated {self.contexts[device].arch}".encode()

    def cuDeviceTotalMem(self, out, device):
        _put(out, self.contexts[device].capacity)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self._objects[handle := 0x1000 * (device + 1)] = self.contexts[device]
        _put(out, handle)

    def cuCtxGetCurrent(self, out):
        _put(out, 0x1000 * (self._context.ordinal + 1) if self.thread.contexts else 0)

    def cuCtxPushCurrent(self, handle):
        require(isinstance(self._objects.get(handle), Context), "INVALID_CONTEXT")
        self.thread.contexts.append(self._objects[handle])

    def cuCtxPopCurrent(self, out):
        self.cuCtxGetCurrent(out)
        require(self._context and self.thread.contexts.pop(), "INVALID_CONTEXT")

    def cuCtxSynchronize(self):
        self._spoil([each for each in self._capturing if each.context is self._context], "cuCtxSynchronize")
        self._context.synchronize()

    def cuThreadExchangeStreamCaptureMode(self, at):
        mode = ctypes.c_int.from_address(at)
        mode.value, self.thread.mode = self.thread.mode, int(cu.CUstreamCaptureMode(mode.value))

    # Streams and events.

    def cuStreamCreate(self, out, flags):
        _put(out, self.handle(Stream(self._context, flags != cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def cuStreamGetId(self, stream, out):
        _put(out, self._stream(stream, "cuStreamGetId").id)

    def cuStreamIsCapturing(self, stream, out):
        capture = self._stream(stream, only_asks=True).capture
        _put(out, 0 if capture is None else 1 if capture.valid else 2, ctypes.c_int)

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, dependencies, count):
        self.cuStreamIsCapturing(stream, status)
        if capture := self._stream(stream).capture:
            _put(number, capture.id)
            _put(graph, self.handle(capture))

    def cuStreamSynchronize(self, stream):
        self._stream(stream, "cuStreamSynchronize").run()
        self._context.raise_fault()

    def cuStreamWaitEvent(self, stream, event, flags):
        other, count = self._get(event, SimpleNamespace).mark
        self._stream(stream, "waiting for work outside it").add(lambda: other.run(count))

    def cuEventCreate(self, out, flags):
        timed = not flags & cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        _put(out, self.handle(SimpleNamespace(context=self._context, mark=(self._context.legacy, 0), timed=timed)))

    def cuEventRecord(self, event, stream):
        stream = self._stream(stream, "an event that will be queried")
        if (event := self._get(event, SimpleNamespace)).timed:
            stream.add(lambda: setattr(event, "time", self.clock()))
        event.mark = stream, stream.added

    def cuEventSynchronize(self, event):
        stream, count = self._get(event, SimpleNamespace).mark
        stream.run(count)
        self._context.raise_fault()

    def cuEventElapsedTime(self, out, *events):
        start, stop = (self._get(event, SimpleNamespace) for event in events)
        require(start.timed and stop.timed, "INVALID_HANDLE", "an event that keeps no time")
        for event in events:
            self.cuEventQuery(event)
        _put(out, (stop.time - start.time) * 1e3, ctypes.c_float)

    def cuEventQuery(self, event):
        stream, count = self._get(event, SimpleNamespace).mark
        require(stream.has_done(count), "NOT_READY")

    def cuEventDestroy(self, event):
        self._get(event, SimpleNamespace)
        del self._objects[event]

    # Memory.

    def cuMemPoolCreate(self, out, address):
        properties = cu.CUmemPoolProps(_ptr=address)
        require(properties.allocType == cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, "INVALID_VALUE")
        require(properties.location.type == cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, "INVALID_VALUE")
        _put(out, self.handle(SimpleNamespace(context=self.contexts[properties.location.id])))

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require(attribute == cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, "INVALID_VALUE")
        self._get(pool, SimpleNamespace).threshold = _array(value, 1)

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        require(size, "INVALID_VALUE")
        _put(out, self._get(pool, SimpleNamespace).context.allocate(size, self._stream(stream, "an allocation")))

    def cuMemFreeAsync(self, address, stream):
        self._context.free(address, self._stream(stream, "a release"))

    def cuMemHostAlloc(self, out, size, flags):
        require(flags & cu.CU_MEMHOSTALLOC_DEVICEMAP, "INVALID_VALUE")
        _put(out, self._context.device.allocate(size))

    def cuMemHostGetDevicePointer(self, out, address, flags):
        require(self._context.device.holds(address) and not flags, "INVALID_VALUE")
        _put(out, address)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        context, data = self._context, copy_of(source, size)
        self._stream(stream, "a copy from pageable memory").add(lambda: context.write(target, data))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        context = self._context
        self._stream(stream, "a copy to the host").add(lambda: ctypes.memmove(target, context.read(source, size), size))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        context = self._context
        self._stream(stream).add(lambda: context.write(target, context.read(source, size)))

    def cuMemsetD8Async(self, target, byte, size, stream):
        context = self._context
        self._stream(stream).add(lambda: context.write(target, bytes([byte & 0xFF]) * size))

    def cuTensorMapEncodeTiled(
        self, out, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, l2, fill
    ):
        require(self._context.device.capability >= 90, "NOT_SUPPORTED")
        require(out % 64 == 0 and _array(steps, rank, ctypes.c_uint32) == [1] * rank, "INVALID_VALUE")
        require(not interleave and not fill and cu.CUtensorMapL2promotion(l2) is not None, "INVALID_VALUE")
        item_size = _ITEM_SIZES[cu.CUtensorMapDataType(kind).name.rpartition("_")[2]]
        span = int(cu.CUtensorMapSwizzle(swizzle).name.rpartition("_")[2].rstrip("B"))
        geometry = _array(sizes, rank), _array(strides, rank - 1), _array(box, rank, ctypes.c_uint32)
        try:
            ctypes.memmove(out, emulator.encode_tensor_map(item_size, address, *geometry, span), 128)
        except emulator.Fault as fault:
            raise Refused("INVALID_VALUE", str(fault)) from None

    # Kernels.

    def cuModuleLoadDataEx(self, out, image, count, options, values):
        given = dict(zip(_array(options, count, ctypes.c_int), _array(values, count)))
        major, minor = map(int, re.search(r"\.version (\d+)\.(\d+)", ptx := ctypes.string_at(image).decode()).groups())
        require(1000 * (major + 4) + 10 * minor <= self.version, "UNSUPPORTED_PTX_VERSION")  # CUDA 12.1 has PTX 8.1
        try:
            self._context.load(ptx)
        except (emulator.Fault, emulator.Unsupported) as fault:
            log = str(fault).encode()[: given[cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]]
            ctypes.memmove(given[cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER], log, len(log))
            raise Refused("INVALID_PTX", "a PTX JIT compilation failed") from None
        self.loaded.append(ptx)
        _put(out, self.handle(SimpleNamespace(context=self._context, ptx=ptx, functions={})))

    def cuModuleGetFunction(self, out, module, name):
        module, name = self._get(module, SimpleNamespace), ctypes.string_at(name).decode()
        require(name in self._context.load(module.ptx).kernels, "NOT_FOUND", name)
        _put(out, module.functions.setdefault(name, self.handle(Function(self._context, module.ptx, name))))

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "INVALID_VALUE")
        require(value <= self._context.device.shared_limit, "INVALID_VALUE")
        self._get(function, Function).shared_limit = value

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        require(not extra, "INVALID_VALUE")
        launch = self._get(function, Function).launch((gx, gy, gz), (bx, by, bz), shared, parameters, False)
        self._stream(stream).add(launch)

    def cuLaunchCooperativeKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters):
        launch = self._get(function, Function).launch((gx, gy, gz), (bx, by, bz), shared, parameters, True)
        self._stream(stream).add(launch)

    # Graphs. One is a list of nodes, and an executable one maps each node's handle to a launch.

    def _node_launches(self, address):
        """The launch that some parameters describe, as an ordinary one and, when called for, as a cooperative one."""
        node = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
        require(not (node.extra or int(node.kern) or int(node.ctx)), "INVALID_VALUE")
        grid, block = (node.gridDimX, node.gridDimY, node.gridDimZ), (node.blockDimX, node.blockDimY, node.blockDimZ)
        function = self._get(int(node.func), Function)
        kinds = (False, True) if grid[0] <= PROCESSORS else (False,)
        return {kind: function.launch(grid, block, node.sharedMemBytes, node.kernelParams, kind) for kind in kinds}

    def cuGraphCreate(self, out, flags):
        _put(out, self.handle([]))

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, parameters):
        before, nodes = _array(dependencies, count) if count else [], self._get(graph, list)
        require(set(before) <= set(nodes), "INVALID_VALUE")
        node = SimpleNamespace(launches=self._node_launches(parameters), cooperative=False, before=before)
        nodes.append(self.handle(node))
        _put(out, nodes[-1])

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        require(attribute == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, "INVALID_VALUE")
        self._get(node, SimpleNamespace).cooperative = bool(cu.CUlaunchAttributeValue(_ptr=value).cooperative)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        """Of the nodes that are ready, the last one runs first."""
        left, order = list(self._get(graph, list)), {}
        while left:
            handle = next(each for each in reversed(left) if order.keys() >= set(self._objects[each].before))
            order[handle] = self._objects[handle].launches[self._objects[handle].cooperative]
            left.remove(handle)
        _put(out, self.handle(order))

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        require(node in (order := self._get(executable, dict)), "INVALID_VALUE")
        order[node] = self._node_launches(parameters)[self._get(node, SimpleNamespace).cooperative]

    def cuGraphLaunch(self, executable, stream):
        stream = self._stream(stream, "cuGraphLaunch")
        for launch in self._get(executable, dict).values():
            stream.add(launch)

    def cuGraphDestroy(self, graph):
        for handle in [*self._get(graph, list), graph]:
            del self._objects[handle]

    def cuGraphExecDestroy(self, executable):
        self._get(executable, dict)
        del self._objects[executable]

    def cuUserObjectCreate(self, out, pointer, destroy, references, flags):
        require(references == 1 and flags == cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "INVALID_VALUE")
        _put(
            out, self.handle(SimpleNamespace(destroy=lambda: ctypes.CFUNCTYPE(None, ctypes.c_uint64)(destroy)(pointer)))
        )

    def cuGraphRetainUserObject(self, graph, owner, count, flags):
        require(count == 1 and flags == cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE, "INVALID_VALUE")
        self._get(graph, Capture).destructors.append(self._get(owner, SimpleNamespace).destroy)

"""The lock that tracing and compiling hold: neither the IR's table of nodes nor LLVM is safe for threads."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

compiling = threading.RLock()

os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Holds the lock, and puts off garbage collection.

    The many small objects of a compilation would set off a full collection, which takes longer than the compilation
    itself once a large framework has been imported.
    """
    with compiling, contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield

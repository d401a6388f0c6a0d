"""The lock that tracing and compiling hold: neither the IR's table of nodes nor LLVM is safe for threads."""

import os
import threading

compiling = threading.RLock()

os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)

"""`jit`, and all that a call needs: binding arguments, the cache, memory and threads."""

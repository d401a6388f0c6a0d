"""The part of the runtime that runs as machine code. It is written in a subset of Python, which `subset` defines."""

"""The limits past which a program is refused. docs/language.md lists them for users."""

RANK = 8
"""Axes of a tensor or tile."""

EXTENT = 1 << 48
"""Elements of a tensor, and blocks of a task."""

TILE_ELEMENTS = 1 << 24
"""Capacity of a tile."""

CALL_DEPTH = 32
"""Nested calls of helpers, which are inlined."""

NESTING = 64
"""Run-time branches and loops inside one another, after inlining."""

UNROLLED = 1024
"""Iterations of a loop or comprehension that runs at compile time, and items of a compile-time sequence."""

STEPS = 200_000
"""Expressions that the front end evaluates for one function."""

STATEMENTS = 10_000
"""Statements of one function, after inlining and unrolling."""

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
"""The front end's work for one function: a step for each expression and each item built, and ten for a statement."""

FOLDED = 4096
"""Steps within which a loop on constants alone is run at compile time, so that its results are constants too."""

TEXT = 1 << 16
"""Characters of a formatted string."""

STATEMENTS = 10_000
"""Statements of one function, after inlining and unrolling."""

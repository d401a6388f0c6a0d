"""The operators. Each is one function over the IR's primitives, run at compile time; a file holds a family."""

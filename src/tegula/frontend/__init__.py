"""From Python source to the IR, by evaluating whatever is known at compile time and emitting the rest."""

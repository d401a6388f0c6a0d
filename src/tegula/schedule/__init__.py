"""From array statements to the loop IR: loops, scratch memory and register vectors."""

"""The intermediate representation.

Expressions (`expr`) are pure, shared and never fail; `scalar` and `arrays` build them. Statements (`stmt`) put them
in order, and hold every effect: naming a value, storing, checking, branching, looping and starting a task.
The loop IR (`loops`) keeps the same control flow, with register vectors and addresses in place of arrays.
"""

from tegula.ir import expr as expr  # first, because it and `scalar` import each other

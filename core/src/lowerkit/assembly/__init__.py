"""Routines: methods that are written directly in the runtime's instructions, and linked to a program's other methods.

A tokenizer or a loop of generation is mostly control flow, and changes its state in branches. torch.export has no form
for that, and would take longer to trace it than the model. The runtime has all that it needs: kernels, arithmetic on
numbers, and a conditional jump. So a routine is a Python function whose operations each append an instruction:

    def count_words(text):
        count = asm.variable(0)
        for place in asm.each(text.size):
            with asm.when(text[place] == ord(" ")):
                count.set(count + 1)
        return asm.array([count])

Python's own `if` and `for` run while the routine is written, and those of this package while it runs. `call` runs one
of the program's compiled methods, whose instructions the linker copies and whose weights it shares.
"""

# Each name that is imported here is exported.
# ruff: noqa: F401
# mypy: implicit-reexport

from lowerkit.assembly.arrays import (
    Array,
    arange,
    array,
    cat,
    constant,
    draw_integer,
    empty,
    full,
    repeat_indices,
    where,
)
from lowerkit.assembly.control import (
    call,
    each,
    find_output_bound,
    get_routine_number,
    kept,
    kept_array,
    loop,
    require,
    share_state,
    variable,
    when,
)
from lowerkit.assembly.linker import Parameter, Routine, link, write_program
from lowerkit.assembly.numbers import Int, Number, as_number, larger, smaller
from lowerkit.assembly.sequences import find_runs, follow, nearest_after, nearest_before, shift, sum_up

"""Finds a race that Triton's pipeliner can make on Hopper, in a kernel's TTGIR.

A load that feeds both an asynchronous product and something else gets one buffer too few. The
next turn's copy then overwrites it while the product still reads it.
"""

import re


def overwritten_operands(ttgir, stages):
    buffers, found = {}, []
    for line in ttgir.splitlines():  # in order, since branches use the same names
        if room := re.search(r"(%\w+) = ttg.local_alloc +: \(\) -> !ttg.memdesc<(\d+)x", line):
            buffers[room[1]] = int(room[2])
        elif view := re.search(r"(%\w+) = ttg.(?:memdesc_\w+|local_alloc) (%\w+)", line):
            buffers[view[1]] = buffers.get(view[2], stages)
        elif waited := re.search(r"warp_group_dot_wait %\S+ (.*) \{pendings = [1-9]", line):
            found += [name for name in waited[1].split(", ") if buffers.get(name, stages) < stages]
    return found

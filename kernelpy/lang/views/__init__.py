"""Arrays that a kernel makes: expressions, transposes, local copies, and those that are chosen at run time.

An expression such as `a[i] - b[j]` is a view of a *virtual* buffer, whose loads compute an element. So it is indexed,
sliced and looped over as any array is, and a chain of operations is one loop.
"""

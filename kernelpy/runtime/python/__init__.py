"""`k.python`: runs a kernel's function in CPython, a thread at a time, so that debuggers can stop in it.

CPython runs the statements, in frames that have the function's own name, lines and variables. `rewriting` replaces each
operator and call with a hook. The hook has the front end translate that one operation, and `executing` runs the
instructions at once. So the types, the checks and the arithmetic are the compiler's own, and are not written twice.

What CPython cannot know is the type of a variable where control flow joins. `joins` finds those beforehand.
"""

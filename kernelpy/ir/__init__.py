"""The intermediate representation (IR): the front end writes it, the passes rewrite it, and the backends print it.

A `Program` is what one thread does, as typed instructions inside structured control flow. `nodes` defines it and states
its rules, `ops` is the table of instructions, and `verifier` checks a program against both. Code emits IR through a
`Builder`, and a pass copies a program with a `Rewriter`.
"""

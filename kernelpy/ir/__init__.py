"""The intermediate representation that every kernel passes through. `nodes` states its rules."""

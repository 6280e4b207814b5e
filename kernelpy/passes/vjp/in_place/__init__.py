"""What the backward pass needs for an array that the kernel reads as well as writes.

The argument holds the values from before the launch, and is never written. So a load that no write can have reached
just reads it again. For the others, `forwarding` keeps what was stored in variables, and where that cannot be done,
`tapes` runs the forward kernel on a copy and records what they read. `races` checks at run time what
dependence analysis cannot prove.
"""

"""The way from `kernel[grid](arguments)` to a device, and the fast path that makes a repeated launch cheap.

`binding` puts a call's arguments in the order of the parameters, and `dispatch` looks for a launcher that accepts
them. If none does, the call takes the general path in `runtime/kernel.py`, and `planner` describes that launch as a
`LaunchPlan`: the guards that a like call passes, and the slots of its argument block. `python_launcher` makes a Python
function of the plan at once. `native_launcher` compiles it to machine code once it has been used often.
"""

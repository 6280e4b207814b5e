"""Maps and copies, in which each element of the result needs one element of each operand."""

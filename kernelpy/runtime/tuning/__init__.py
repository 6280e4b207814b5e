"""Times launches, and chooses among the settings of a kernel by those times."""

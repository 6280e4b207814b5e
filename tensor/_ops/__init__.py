"""The functions of the main namespace, each with its gradient beside it."""

"""Checks that a kernel gives the same answer on every device."""

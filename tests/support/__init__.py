"""Plugins and helpers that the tests share."""

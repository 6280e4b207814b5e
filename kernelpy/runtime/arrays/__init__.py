"""Device arrays: their geometry, and how they pass to and from other libraries without a copy."""

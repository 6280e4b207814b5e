"""The functions of `kp.tile`.

Slices, scans, sorts and the rest have no ops of their own. They are written with `tile_gather`, which rearranges a
tile, and with arithmetic on whole tiles, so they give the same bits on every device.
"""

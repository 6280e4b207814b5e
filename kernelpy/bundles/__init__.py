"""Exports captured graphs for a browser.

In come the launches that `kp.capture(for_export=True)` recorded. Out goes a *bundle*: a folder with a WGSL shader for
each kernel, the arrays' contents, a manifest of the steps, and the JavaScript in `static/` that replays them.
"""

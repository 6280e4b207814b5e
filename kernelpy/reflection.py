"""Reads users' signatures and annotations, though an annotation may name what only a type checker imports.

From 3.14 on, Python evaluates an annotation when it is read. Here such a name becomes a `ForwardRef`.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)

    def annotations_of(owner: type) -> dict[str, Any]:
        return inspect.get_annotations(owner, format=Format.FORWARDREF)

else:
    signature, annotations_of = inspect.signature, inspect.get_annotations

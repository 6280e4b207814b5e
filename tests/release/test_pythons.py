import sys

import pytest

from tests.support.running import run_python


@pytest.mark.skipif(sys.version_info < (3, 13), reason="there is always a GIL")
def test_python_without_the_gil_is_refused():
    script = """
        import sys
        sys._is_gil_enabled = lambda: False
        try:
            import kernelpy
        except ImportError as error:
            print(error)
    """
    assert "PYTHON_GIL=1" in run_python(script)

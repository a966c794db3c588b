"""The tests' own guard against Earmark calling what a library has deprecated."""

import subprocess
import sys

import pytest

# A library's deprecated function, called by the code of the module that is named.
PROGRAM = """
import warnings

old = warnings.deprecated("Use the new one.", category={category})(lambda: None)
exec("old()", {{"__name__": "{module}", "old": old}})
"""


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_earmarks_own_use_is_an_error_here_and_in_a_new_process(category):
    program = PROGRAM.format(category=category.__name__, module="earmark.audio")
    with pytest.raises(category, match="Use the new one"):
        exec(program, {})
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and "Use the new one" in done.stderr


def test_another_librarys_use_stays_a_warning():
    program = PROGRAM.format(category="FutureWarning", module="thop.profile")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "Use the new one" in done.stderr

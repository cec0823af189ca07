"""Imported first, so that `python -m conformance watch` runs no file of the user's that has a standard module's name.

Python puts the current folder first on the path. The command needs it there for nothing: the program gets its own.
"""

import os
import sys

if sys.argv[:2] == ["-m", "watch"] and sys.path[:1] == [os.getcwd()] and "conformance" in sys.orig_argv:
    sys.path.append(sys.path.pop(0))

"""Python runs this as it starts, when this folder is on its path. It must work on a Python that lacks lastbit."""

import os
import sys
from importlib.machinery import SourceFileLoader

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    startup = type(sys)("_lastbit_startup")
    startup.__file__ = os.path.join(os.path.dirname(_FOLDER), "startup.py")
    sys.modules[startup.__name__] = startup
    SourceFileLoader(startup.__name__, startup.__file__).exec_module(startup)
    sys.path[:] = [folder for folder in sys.path if not startup.is_boot_folder(folder)]
    startup.boot()


def _run_the_next() -> None:
    """The user's own `sitecustomize`, or the system's, takes this one's place."""
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_start()
_run_the_next()

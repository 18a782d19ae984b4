"""What a pickled program calls while it loads, to rebuild the user's code on a worker.

The user's own modules are imported there only for native code. Each is mirrored by an empty
module that gets just the names that the program reads. `gpu_side/inputs/code/` is the other half:
it writes the pickles, and names the functions of this package's files in them.
"""

from .objects import is_python_object, lifted
from .scope import CLASSES, Installed, Mirrors, Scope, loading

__all__ = ["CLASSES", "Installed", "Mirrors", "Scope", "is_python_object", "lifted", "loading"]

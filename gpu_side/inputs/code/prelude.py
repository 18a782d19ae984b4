"""The start of every program: the functions and classes that nearly all of them name.

pickle imports a name's module each time that it writes the name, which would be much of the cost
of a small program. A pickler that starts from this memo refers to them by number instead.
"""

import importlib
import io
import pickle
from collections import OrderedDict

from ....protocol.mirror import objects, own_code

_NAMES = (
    type,
    object,
    OrderedDict,
    importlib.import_module,
    objects.lifted,
    own_code.module,
    own_code.set_globals,
    own_code.unset_globals,
    own_code.function,
    own_code.fill_function,
    own_code.cell,
    own_code.fill_cell,
    own_code.own_class,
    own_code.fill_class,
)

_file = io.BytesIO()
_pickler = pickle.Pickler(_file, 5)
_pickler.dump(_NAMES)

MEMO = _pickler.memo
# It drops its tuple rather than return it, so a worker reads on into the program's first pickle.
BYTES = _file.getvalue().removesuffix(pickle.STOP) + pickle.POP

"""Every method, by name. Importing this loads neither half of any."""

from fedmocha.methods.base import Method
from fedmocha.methods.dual.method import Dual
from fedmocha.methods.minibatch.method import Minibatch
from fedmocha.methods.private.method import Private
from fedmocha.methods.trees.method import Trees

_REGISTERED = (
    Dual(),
    Minibatch(),
    Private(),
    Trees(),
)
METHODS: dict[str, Method] = {name: method for method in _REGISTERED for name in method.names}

"""Every use of a private name of Keras, and every patch of Keras.

Keras may change these in any release. So each name is looked up through `guards`,
and the hooks that the weights depend on are checked to run: a change stops training.
The frameworks' own functions are patched by the same means, mostly from `_backends`.
"""

from gradient_accumulator._keras.patching import Hook, call_with
from gradient_accumulator._keras.variables import Sandbox, only_if, read, state_variable

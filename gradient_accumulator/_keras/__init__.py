"""Every use of a private name of Keras, and every patch.

Keras may change these in any release. So each name is looked up through `guards`,
and each hook is checked to have run: a change stops training, and never alters it.
"""

from gradient_accumulator._keras.patching import Hook, call_with
from gradient_accumulator._keras.variables import Sandbox, only_if, read, state_variable

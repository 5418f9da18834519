"""How Keras trains on TensorFlow, and how state gets into a `tf.train.Checkpoint`."""

import io
from typing import Any

import numpy as np
import tensorflow as tf

from gradient_accumulator._backends.protocols import Trainer
from gradient_accumulator._keras.loop import WindowedLoop
from gradient_accumulator._kernel import Tensor

_STATE = "accumulation_state"


class _Checkpointed(tf.__internal__.tracking.Trackable):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state = state

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        arrays, file = dict[str, Any](), io.BytesIO()
        with tf.init_scope():
            self._state.save_own_variables(arrays)
            np.savez(file, allow_pickle=False, **arrays)
            return {"state": tf.constant(file.getvalue())}

    def _restore_from_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._state.load_own_variables(np.load(io.BytesIO(tensors["state"].numpy())))


class _TensorflowLoop(WindowedLoop):
    """A tracked attribute would be shared with the plain model, so this lists it."""

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        children = super()._trackable_children(save_type, **kwargs)
        own = save_type == "checkpoint" and self._saved_state(is_loading=False)
        return {**children, _STATE: own.trackable} if own else children

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        if name == _STATE:
            return self._saved_state(is_loading=True).trackable
        return super()._lookup_dependency(name, *args)


class _Holder(tf.__internal__.tracking.Trackable):
    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        variables = self.variables if save_type == "checkpoint" else ()
        return {str(index): variable for index, variable in enumerate(variables)}

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        return self._trackable_children().get(name)


def _ready_at_once(create: Any, **options: Any) -> Any:
    """Without this, a variable that a trace makes can't be read until that ends."""
    if tf.is_symbolic_tensor(options.get("initial_value")):
        return create(**options)
    with tf.init_scope():
        return create(**options)


class TfTrainer(Trainer):
    loop = _TensorflowLoop
    holder = _Holder
    builds_ahead = False
    reader = "get_tf_dataset"

    def run_step(self, model: Any, training: bool, batch: Any) -> Any:
        with tf.variable_creator_scope(_ready_at_once):
            return super().run_step(model, training, batch)

    def checkpoint(self, state: Any, owner: Any = None, name: str = "") -> None:
        state.trackable = _Checkpointed(state)
        if owner is not None:
            owner._track_trackable(state.trackable, name, overwrite=True)

"""What `compile` leaves on a model."""

from collections.abc import Callable
from typing import Any

import keras

from gradient_accumulator._keras.guards import imported, private
from gradient_accumulator._keras.optimizers import no_build
from gradient_accumulator._keras.patching import Hook, call_with, original
from gradient_accumulator._keras.variables import read
from gradient_accumulator._kernel import Logs

# The trainer that all backends share. Its name differs between versions of Keras.
*_, _Trainer = (x for x in keras.Model.__mro__ if "get_metrics_result" in vars(x))


def overrides(model: keras.Model, method: str) -> bool:
    function = getattr(original(model, method), "__func__", None)
    return function is not getattr(keras.Model, method)


def knows_of_processes() -> bool:
    """Whether Keras on torch trains with `torch.distributed`, as it does from 3.16."""
    return hasattr(keras.Model, "_initialize_ddp")


def distribute(model: keras.Model) -> None:
    """Has Keras on torch wrap the model for its processes, as its own `fit` does."""
    private(model, "_initialize_ddp")()


def local_metrics() -> Hook:
    """Keeps Keras on torch from waiting for all processes when it reads the metrics."""
    local = vars(_Trainer)["get_metrics_result"]
    return Hook(keras.Model, "get_metrics_result", lambda _, model: local(model))


def results_of_all(get_metrics_result: Callable[[], Logs]) -> Logs:
    """Calls that method of a model, and reads any result that is a variable in time.

    Keras on torch has the processes' sums in the variables only while it asks for the
    results. A variable that is read later would show one process's part.
    """

    def values(get_results: Any, model: keras.Model) -> Logs:
        results = get_results(model).items()
        return {k: read(x) if isinstance(x, keras.Variable) else x for k, x in results}

    return call_with([Hook(_Trainer, "get_metrics_result", values)], get_metrics_result)


def arguments(model: keras.Model) -> dict[str, Any]:
    return dict(private(private(model, "_compile_config"), "config"))


def loss_tracker(model: keras.Model) -> keras.Metric:
    """The metric that logs `loss`. Each `compile` makes a new one."""
    return private(model, "_loss_tracker")


def metrics(model: keras.Model) -> keras.Metric | None:
    """The one object that holds all the metrics given to `compile`."""
    return private(model, "_compile_metrics")


def flat_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics given to `compile`, once the model has updated them."""
    return (
        [] if (holder := metrics(model)) is None else list(private(holder, "metrics"))
    )


def loss(model: keras.Model) -> Any:
    """The one object that holds all the losses given to `compile`."""
    return private(model, "_compile_loss")


def has_unbuilt_parts(model: keras.Model) -> bool:
    """Whether the losses or the metrics given to `compile` have yet to see a batch."""
    return any(x is not None and not x.built for x in (loss(model), metrics(model)))


def no_metrics(model: keras.Model) -> Hook:
    return Hook(model, "compute_metrics", lambda *_, **__: {})


def losses(model: keras.Model) -> list[keras.Loss]:
    """The losses given to `compile`, once the model has computed one."""
    holder = loss(model)
    entries = None if holder is None else private(holder, "_flat_losses")
    return [private(entry, "loss") for entry in entries or ()]


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    """The metrics that log each output's loss."""
    holder = loss(model)
    return [] if holder is None else list(private(holder, "metrics"))


def build_for(model: keras.Model, batch: Any) -> None:
    """Builds what `fit` would before its first step, except for the optimizer."""
    build = private(model, "_symbolic_build")
    call_with([no_build(model.optimizer)], lambda: build(data_batch=batch))


def data_adapter(x: Any, y: Any, sample_weight: Any, **options: Any) -> Any:
    """What `fit` reads its data through."""
    make = imported("trainers.data_adapters:get_data_adapter")
    return make(x, y, sample_weight, **options)


def holds_arrays(*data: Any) -> bool:
    """Whether `fit` would cut this into batches itself."""
    module = imported("trainers.data_adapters.array_data_adapter")
    return bool(private(module, "can_convert_arrays")(data))

"""Keras's callbacks, through each stack of wrappers."""

import keras
import pytest
from keras import callbacks

from tests.shared.oracle import (
    STRATEGIES,
    accumulating,
    assert_exact,
    assert_same_logs,
    fit,
    flat,
    large,
    regression,
    sgd,
)


def averaging():
    return sgd(use_ema=True, ema_momentum=0.5)


def scaled():
    return keras.optimizers.LossScaleOptimizer(averaging(), initial_scale=4.0)


@STRATEGIES
@pytest.mark.parametrize("optimizer", [averaging, scaled])
@pytest.mark.slow
def test_rate_swap_board_checkpoint_and_stopping(strategy, optimizer, tmp_path):
    data, histories = regression(24), []
    goal, model = (
        large(optimizer=optimizer),
        accumulating(strategy, optimizer=optimizer, steps=3),
    )
    start = flat(goal)
    for name, one, size in (("goal", goal, 12), ("ours", model, 4)):
        used = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=10, factor=0.5),
            callbacks.SwapEMAWeights(swap_on_epoch=True),
            callbacks.TensorBoard(tmp_path / name, update_freq=1),
            callbacks.ModelCheckpoint(tmp_path / f"{name}.keras"),
            callbacks.EarlyStopping(
                patience=2, min_delta=10, restore_best_weights=True
            ),
        ]
        histories.append(
            fit(one, data, size, epochs=9, validation_data=data, callbacks=used)
        )
    assert len(histories[1]["loss"]) == 3
    assert_same_logs(histories[1], histories[0])
    assert_exact(model, goal, start)
    saved = [
        keras.saving.load_model(tmp_path / f"{name}.keras") for name in ("ours", "goal")
    ]
    assert_exact(*saved, start)
    assert list((tmp_path / "ours" / "train").glob("events.*"))


def test_callbacks_see_whole_windows_and_the_bar_counts_batches(capsys):
    model, seen = accumulating("model", steps=4), []

    class Note(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append((batch, int(self.model.optimizer.iterations), list(logs)))

    fit(model, regression(100), 8, callbacks=[Note()], verbose=1)
    assert seen == [
        (3, 1, ["loss"]),
        (7, 2, ["loss"]),
        (11, 3, ["loss"]),
        (12, 4, ["loss"]),
    ]
    assert "13/13" in capsys.readouterr().out


def test_stopping_from_a_batch_callback_ends_on_a_whole_update():
    goal, model = large(), accumulating("model", steps=3)
    start = flat(goal)
    for one, size in ((goal, 12), (model, 4)):

        def stop(*_, one=one, **__):
            return setattr(one, "stop_training", True)

        fit(
            one,
            regression(),
            size,
            epochs=2,
            callbacks=[callbacks.LambdaCallback(on_train_batch_end=stop)],
        )
    assert_exact(model, goal, start)

"""A patch lasts for one call on one thread, whatever happens during it."""

import contextlib
import itertools
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
from keras import callbacks

import gradient_accumulator as ga
from gradient_accumulator._keras import Hook, call_with, patching
from tests.shared.oracle import (
    ROOT,
    accumulating,
    assert_exact,
    fit,
    flat,
    large,
    normed,
    regression,
)
from tests.shared.updates import OwnEvaluate


def test_a_patch_acts_on_its_own_thread_and_is_undone():
    owner = types.SimpleNamespace(name=lambda: "stock")
    stock = owner.name
    with ThreadPoolExecutor(1) as pool:
        found = call_with(
            [Hook(owner, "name", lambda _: "ours")],
            lambda: (owner.name(), pool.submit(owner.name).result()),
        )
    assert found == ("ours", "stock")
    assert owner.name is stock


def test_threads_may_leave_in_any_order():
    owner = types.SimpleNamespace(name=lambda: "stock")
    stock, entered, left = owner.name, threading.Event(), threading.Event()

    def second():
        entered.set()
        assert left.wait(10)
        return owner.name()

    def first():
        hooks = [Hook(owner, "name", lambda _: "second")]
        return pool.submit(call_with, hooks, second), entered.wait(10)

    with ThreadPoolExecutor(1) as pool:
        later, _ = call_with([Hook(owner, "name", lambda _: "first")], first)
        assert owner.name() == "stock"
        left.set()
        assert later.result() == "second"
    assert owner.name is stock


def interrupted(function, moment):
    """Raises at that `moment` in `patching`'s code. Returns whether it got that far.

    Python delivers a signal as a function starts or a call returns.
    """
    moments = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_code.co_filename == patching.__file__
        if is_ours and event != "c_call" and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("fails", [False, True])
def test_an_interrupt_at_any_moment_leaves_no_patch(fails):
    class Base:
        def inherited(self):
            return "stock"

    class Owner(Base):
        def own(self):
            return "stock"

    instance, before = Owner(), dict(vars(Owner))
    targets = [(Owner, "inherited"), (Owner, "own"), (instance, "own")]
    hooks = [Hook(*target, lambda *_: "ours") for target in targets]

    def nested():
        with contextlib.suppress(ZeroDivisionError):
            call_with(
                hooks, call_with, hooks, lambda: (instance.own(), 1 / (not fails))
            )

    for moment in itertools.count():
        was_interrupted = interrupted(nested, moment)
        assert (dict(vars(Owner)), vars(instance)) == (before, {})
        assert not any(patching.is_hooked(*target) for target in targets)
        if not was_interrupted:
            break
    assert moment > 50
    assert call_with(hooks, lambda: instance.inherited()) == "ours"


def test_an_interrupted_fit_leaves_keras_as_it_was_and_can_go_on():
    options = {"normalization": "exact_batch", "compiling": {"run_eagerly": True}}
    goal, model = large(normed), accumulating("model", normed, steps=2, **options)
    start, data = flat(goal), regression(8)
    owners = [keras.Layer, keras.Loss, type(model.layers[1]), model.layers[1]]
    fit(model, data, 4)
    before = [dict(vars(owner)) for owner in owners]
    for moment in range(0, 300, 37):
        assert interrupted(lambda: fit(model, data, 4), moment)
        assert [vars(owner).keys() for owner in owners] == [x.keys() for x in before]
        assert [dict(vars(owner)) for owner in owners[:3]] == before[:3]
    fit(model, data, 4)
    fit(goal, data, 8, epochs=2)
    assert_exact(model, goal, start)


def interrupt(batch, logs):
    raise KeyboardInterrupt


def test_an_interrupt_leaves_nothing_of_flush_window_on_the_model():
    model = accumulating("optimizer", steps=3)
    used = [ga.FlushWindow(), callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        fit(model, regression(), 4, callbacks=used)
    assert "_get_metrics_result_or_logs" not in vars(model)


def test_under_an_own_evaluate_what_it_leaves_does_nothing_and_goes():
    model = large(OwnEvaluate)
    used = [ga.FlushWindow(), callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        fit(model, regression(), 4, callbacks=used)
    model.evaluate(*regression(), verbose=0)
    assert "_get_metrics_result_or_logs" in vars(model)
    fit(model, regression(8), 4)
    assert "_get_metrics_result_or_logs" not in vars(model)


def test_the_manual_lists_every_hook_and_all_are_made_in_one_place():
    package, page = ROOT / "gradient_accumulator", ROOT / "docs" / "hooks.md"
    making = {
        p: p.read_text() for p in package.rglob("*.py") if "Hook(" in p.read_text()
    }
    assert {path.parent.name for path in making} == {"_keras"}
    names = set(re.findall(r'Hook\([^,]+, "(\w+)"', "".join(making.values())))
    assert len(names) > 8
    assert not [name for name in names if f"{name}`" not in page.read_text()]

"""How processes agree and fail together, played by threads."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from gradient_accumulator._backends.processes import Processes
from gradient_accumulator._backends.replicas import WorkerFailed, WorkerLost
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.summing.joining import Joiner
from gradient_accumulator._engine.window import UncutWindow, Window, filled_up
from gradient_accumulator._keras import guards, iterators
from tests.backends.jobs import Batches
from tests.shared.oracle import flat, normal


class Thread(Processes):
    def __init__(self, index, rows, barrier):
        self._index, self._rows, self.barrier = index, rows, barrier
        self.total = self.workers = len(rows)

    def worker_index(self):
        return self._index

    def _all_gather(self, data):
        self._rows[self._index] = data
        self.barrier.wait()
        # Like a real collective, this fails unless all have passed as many bytes.
        found = np.stack(self._rows)
        self.barrier.wait()
        return found


def on_each(count, function):
    """What `function(replicas, index)` returns or raises on each."""
    rows, barrier = [None] * count, threading.Barrier(count, timeout=20)
    with ThreadPoolExecutor(count) as pool:
        runs = [
            pool.submit(function, Thread(i, rows, barrier), i) for i in range(count)
        ]
    return [run.exception() or run.result() for run in runs]


@given(st.lists(st.integers(0, 600) | st.integers(0, 9000), min_size=1, max_size=3))
def test_messages_of_any_sizes_reach_everyone(sizes):
    sent = [np.random.default_rng(i).bytes(size) for i, size in enumerate(sizes)]
    found = on_each(len(sent), lambda replicas, i: replicas.exchange("bytes", sent[i]))
    assert found == [sent] * len(sent)


@given(st.integers(0, 2), st.integers(0, 3))
def test_an_error_at_any_point_is_raised_on_all_and_leaves_them_in_step(failing, after):
    def program(replicas, index):
        def work():
            for turn in range(4):
                if (index, turn) == (failing, after):
                    raise KeyError("gone")
                replicas.together(lambda: replicas.anywhere(False))

        try:
            replicas.together(work)
        except (KeyError, WorkerFailed) as error:
            return type(error), str(error), replicas.most(index)

    told = WorkerFailed, f"Process {failing} failed with KeyError: 'gone'", 2
    expected = [(KeyError, "'gone'", 2) if i == failing else told for i in range(3)]
    assert on_each(3, program) == expected


def test_processes_that_take_different_turns_are_told_so():
    for error in on_each(2, lambda replicas, i: replicas.exchange("ab"[i], None)):
        assert isinstance(error, WorkerLost)
        assert "they wait for ['a', 'b']" in str(error)


def test_an_error_of_ones_own_outranks_a_death():
    def program(replicas, index):
        return replicas.together(lambda: 1 / 0) if index else replicas.barrier.abort()

    error = on_each(2, program)[1]
    assert isinstance(error, ZeroDivisionError)
    assert "Another process has died" in error.__notes__[0]


SHARES = st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=2, max_size=3)


@given(SHARES.filter(lambda sizes: any(map(any, sizes))))
def test_any_shares_make_one_window(sizes):
    data = [[(normal(n, 2, seed=i),) for n in own] for i, own in enumerate(sizes)]

    def program(replicas, index):
        batches = filled_up(data[index], replicas, steps=3)
        window = Window(batches, 2, replicas)
        (tried,) = UncutWindow(batches).first_round(2, replicas)
        own = sum(map(size_of, window.micro_batches))
        return len(batches), window.samples, window.offset, own, flat(tried).tolist()

    totals = list(map(sum, sizes))
    first = next(x for own in data for (x,) in own if len(x))[:2].ravel().tolist()
    assert on_each(len(sizes), program) == [
        (max(map(len, sizes)), sum(totals), sum(totals[:i]), total, first)
        for i, total in enumerate(totals)
    ]


def test_one_process_needs_no_collective():
    alone, batch = Thread(0, [None], barrier=None), (np.ones(2),)
    assert alone.exchange("a topic", 3) == [3]
    assert alone.first(batch) is batch
    assert alone.gather(batch[0]) is batch[0]


def test_a_setting_that_differs_is_named_on_all():
    def program(replicas, index):
        return filled_up([], replicas, steps=2, learning_rate=[0.1, 0.2][index])

    for error in on_each(2, program):
        assert isinstance(error, ValueError)
        assert "Received: learning_rate=[0.1, 0.2]" in str(error)


def test_outputs_are_joined_in_the_order_of_the_processes():
    rows, means = [normal(3, 2), normal(1, 2, seed=1)], [2.0, 6.0]

    def program(replicas, index):
        own = [ops.array(rows[index]), ops.array(means[index])]
        joiner = Joiner([len(rows[index])], 4, replicas.gather)
        return list(map(ops.convert_to_numpy, joiner.predictions([own])))

    for joined, mean in on_each(2, program):
        assert np.array_equal(joined, np.concatenate(rows))
        assert mean == 3


def test_all_learn_that_the_samples_of_one_have_another_shape():
    def program(replicas, index, lengths):
        return Window([(normal(2, lengths[index]),)], None, replicas).has_one_shape()

    assert on_each(2, functools.partial(program, lengths=(3, 3))) == [True] * 2
    assert on_each(2, functools.partial(program, lengths=(3, 4))) == [False] * 2


def epoch_of(sizes, *mixins):
    batches = [(np.full((size, 2), size, "float32"),) for size in sizes]
    base = guards.imported("trainers.epoch_iterator:EpochIterator")
    return type("Iterator", (*mixins, base), {})(Batches(batches))


@given(st.lists(st.integers(1, 5), min_size=2, max_size=3), st.integers(1, 3))
def test_all_go_through_the_windows_of_the_longest_data(counts, steps):
    def program(replicas, index):
        epoch = epoch_of([2] * counts[index], iterators.InWindows)
        epoch.lengths, epoch.most, epoch.keep = lambda: (steps, np.inf), 1, lambda x: x
        epoch.fill = lambda own, steps: filled_up(own, replicas, steps=steps)
        return [(first, list(map(size_of, next(x)))) for first, _, x in epoch]

    for count, windows in zip(counts, on_each(len(counts), program), strict=True):
        sizes = [2] * count + [0] * (max(counts) - count)
        starts = range(0, len(sizes), steps)
        assert windows == [(start, sizes[start : start + steps]) for start in starts]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([[0], [0, 3, 2]], [3]), ([[2], [3]], [2]), ([[0], [0]], [])],
)
def test_all_build_from_the_first_batch_that_has_samples(sizes, expected):
    def program(replicas, index):
        adapter = epoch_of(sizes[index]).data_adapter
        steps = iterators.FirstBatch(adapter, replicas.first)
        return [size_of(batch) for _, _, (batch,) in steps]

    assert on_each(2, program) == [expected] * 2


@pytest.mark.parametrize("steps", [2, 5])
def test_each_batch_of_an_own_test_is_checked_and_the_end_once(steps):
    class Steps:
        """Like Keras's iterator on jax, it may offer more steps than there is data."""

        def __init__(self):
            self.source, self.numbers = iter("ab"), iter(range(steps))

        def __iter__(self):
            return self

        def __next__(self):
            return (step := next(self.numbers)), step, self.source

    epoch, seen = type("Checked", (iterators.InStep, Steps), {})(), []
    epoch.check = seen.append
    found = [batch for _, _, source in epoch if (batch := next(source, None))]
    assert (found, seen) == (["a", "b"], ["a", "b", None])

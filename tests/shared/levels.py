"""Graphs for exact batch norm level by level, and stand-ins for its store."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import keras
from keras import layers, ops

from tests.shared.norms import norm
from tests.shared.oracle import (
    mlp,
    only_on,
)

EAGER = {"run_eagerly": True}


# These test the host's own logic, and jax compiles each eager operation for long.
HOST_ONLY = only_on("tensorflow", "torch", because="it is the same on every backend")


def dense(units=4, **options):
    return layers.Dense(units, "tanh", **options)


def chain(depth, *after_each):
    makers = [norm, dense, *after_each] * depth
    return mlp(*(make() for make in makers))


class Twice(layers.Layer):
    def __init__(self, *between, **options):
        super().__init__(**options)
        self.parts = [norm(), dense(), *between, norm()]

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Counted(layers.Layer):
    """Notes the samples of each call. It counts them only where nothing is traced."""

    sizes = None

    def call(self, x):
        if Counted.sizes is not None:
            Counted.sizes.append(x.shape[0])
        return x * 1


def open_files(directory):
    """This process's open files in the directory, with or without a name."""
    links = (x for x in Path("/proc/self/fd").iterdir() if x.exists())
    return [x for x in links if os.readlink(x).startswith(str(directory))]


@contextlib.contextmanager
def filling(after_files=0):
    """Has the files that are opened after the first few refuse every write."""
    opened, make = [], tempfile.TemporaryFile

    def file(**options):
        opened.append(options)
        is_full = len(opened) > after_files
        return open("/dev/full", "r+b") if is_full else make(**options)

    with mock.patch("tempfile.TemporaryFile", file):
        yield opened


class Code(layers.Layer):
    """Runs `code(self, x)`, and has the `parts` as attributes."""

    def __init__(self, code, name=None, **parts):
        super().__init__(name=name)
        self.code, self.supports_masking = code, True
        for attribute, part in parts.items():
            setattr(self, attribute, part)

    def call(self, x, training=None):
        return self.code(self, x)


def residual(inner=dense):
    def code(self, x):
        branch = self.second(self.inner(ops.tanh(self.first(x))))
        return layers.Activation("tanh")(layers.add([x, branch]))

    return Code(code, first=norm(), inner=inner(), second=norm())


def decaying():
    return keras.optimizers.SGD(0.05, momentum=0.5, weight_decay=0.5)

import keras
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from tests.shared.oracle import compare, normal, only_on
from tests.shared.slices import assert_same
from tests.shared.trainers import framework

pytestmark = [pytest.mark.wide, only_on("tensorflow", because="only it copies so much")]
SIDES = (5, 4, 3)


@pytest.fixture
def planes(monkeypatch):
    """The calls of a 2D convolution, where every volume counts as large."""
    module, calls = "gradient_accumulator._backends.tensorflow.convolution", []
    monkeypatch.setattr(f"{module}._MOST_COPIED", 1)
    monkeypatch.setattr(f"{module}._pywrap_util_port.IsMklEnabled", lambda: False)
    convolve = framework.nn.conv2d
    monkeypatch.setattr(
        framework.nn, "conv2d", lambda *a: calls.append(a) or convolve(*a)
    )
    return calls


@pytest.mark.parametrize("mode", ["eager", "any size"])
@settings(max_examples=6, phases=[Phase.generate])
@given(
    kernel=st.tuples(st.integers(2, 4), st.integers(1, 3), st.integers(1, 3)),
    padding=st.sampled_from(["same", "valid"]),
    strides=st.sampled_from([1, 1, 2]),
)
def test_planes_give_the_volumes_gradients(
    on_cpu, planes, mode, kernel, padding, strides
):
    def build():
        convolution = layers.Conv3D(2, kernel, strides, padding)
        return keras.Sequential(
            [keras.Input((*SIDES, 2)), layers.Dense(3), convolution]
        )

    planes.clear()
    x = normal(3, *SIDES, 2)
    assert_same(build, lambda f, x: ops.sum(f(x) ** 2), x, mode, size=2, remat=True)
    assert bool(planes) == (strides == 1)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [True, False])
def test_only_remat_takes_planes(on_cpu, planes, remat):
    def build():
        volumes = keras.Input((None, None, None, 1))
        first, last = (layers.Conv3D(2, 3, padding="same") for _ in range(2))
        return keras.Sequential([volumes, first, layers.BatchNormalization(), last])

    data = normal(6, *SIDES, 1), normal(6, *SIDES, 2, seed=1)
    compare(build=build, data=data, batch_size=1, remat=remat)
    assert bool(planes) == remat

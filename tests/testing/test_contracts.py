"""Every built-in keeps its contract, and every clause can fail."""

import itertools
import re

import keras
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator import testing
from gradient_accumulator.testing import _clipper, _normalization, _strategy
from tests.shared.oracle import ROOT, only_on

TRACES = only_on("tensorflow", "jax", because="torch runs every mode eagerly")


@pytest.mark.wide
@pytest.mark.parametrize(
    "name", ["value", "norm", "global_norm", "adaptive", "auto", "zclip"]
)
def test_built_in_clippers(name):
    assert testing.check_clipper(name) is None


@pytest.mark.parametrize("name", ["batch", "exact_batch", "frozen", "group"])
@pytest.mark.slow
def test_built_in_normalizations(name):
    assert testing.check_normalization(name) is None


@pytest.mark.parametrize("name", ["layer", "model", "optimizer"])
def test_built_in_strategies(name):
    assert testing.check_strategy(name) is None


def broken_clauses(check, *arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check(*arguments, **options)
    return re.findall(r"^- (\w+):", str(caught.value), re.MULTILINE)


@pytest.fixture
def only(monkeypatch):
    """Narrows a contract to one clause, as the others would only take time."""

    def narrow(module, name):
        (clause,) = [clause for clause in module.CLAUSES if clause.__name__ == name]
        monkeypatch.setattr(module, "CLAUSES", [clause])

    return narrow


def decays(gradients, variables):
    variables[0].assign(variables[0] / 2)
    return gradients


class CountsInPython(ga.Clipper):
    calls = 0

    def clip(self, gradients, variables):
        self.calls += 1
        return [gradient / self.calls for gradient in gradients]


BAD_CLIPPERS = {
    "keeps_shapes": lambda gradients, _: [ops.ravel(g) for g in gradients],
    "keeps_dtypes": lambda gradients, _: [ops.cast(g, "float32") for g in gradients],
    "leaves_variables_alone": decays,
    "finite_on_zeros": lambda gradients, _: [g / ops.sum(g * g) for g in gradients],
    "keeps_state_in_variables": CountsInPython,
    "same_when_compiled": CountsInPython,
    "survives_saving": CountsInPython,
}


def cases(plugins):
    return [
        pytest.param(name, marks=[TRACES] * (name == "same_when_compiled"))
        for name in plugins
    ]


@pytest.mark.parametrize("clause", cases(BAD_CLIPPERS))
def test_each_clipper_clause_can_fail(clause, only):
    ga.register_clipper("bad")(BAD_CLIPPERS[clause])
    only(_clipper, clause)
    assert broken_clauses(testing.check_clipper, "bad") == [clause]


class WaitsInPython(ga.Clipper):
    """Its first calls agree in every mode, and in a graph it never clips."""

    def __init__(self):
        self.calls = 0

    def has_waited(self):
        self.calls += 1
        return self.calls > 100

    def clip(self, gradients, variables):
        return [g / 2 for g in gradients] if self.has_waited() else gradients


class WaitsInItsClass(WaitsInPython):
    seen = 0

    def has_waited(self):
        type(self).seen += 1
        return self.seen > 10**6


def waits_in_a_closure():
    sizes = []

    def clip(gradients, variables):
        sizes.append(len(gradients))
        return [g / 2 for g in gradients] if len(sizes) > 100 else gradients

    return clip


class DrawsFromAGenerator(ga.Clipper):
    """On jax, it would add the same noise at every update."""

    def build(self, variables):
        self.seed = keras.random.SeedGenerator(0)

    def clip(self, gradients, variables):
        return [g + keras.random.normal(g.shape, seed=self.seed) for g in gradients]


CALLS = itertools.count()


def waits_in_a_global(gradients, variables):
    return [g / 2 for g in gradients] if next(CALLS) > 10**6 else gradients


@pytest.mark.parametrize(
    ("plugin", "state"),
    [
        (WaitsInPython, "self.calls"),
        (WaitsInItsClass, "self.seen"),
        (waits_in_a_closure(), "sizes"),
        (waits_in_a_global, "CALLS"),
        (DrawsFromAGenerator, "self.seed.state"),
    ],
)
def test_a_count_in_python_is_named_though_no_result_shows_it(plugin, state, only):
    only(_clipper, "keeps_state_in_variables")
    with pytest.raises(AssertionError, match=f"change `{state}`, which"):
        testing.check_clipper(plugin)


def test_a_seed_in_a_variable_and_a_layer_found_by_name_are_no_faults():
    @ga.register_clipper("noisy_head")
    class NoisyHead(ga.Clipper):
        def set_model(self, model):
            self.kernel, self.optimizer = (
                model.get_layer("head").kernel,
                model.optimizer,
            )

        def build(self, variables):
            self.seed = keras.random.SeedGenerator(0)
            self.seed.state = self.add_variable((2,), dtype=self.seed.state.dtype)

        def clip(self, gradients, variables):
            noise = keras.random.normal(self.kernel.shape, seed=self.seed)
            pairs = zip(gradients, variables, strict=True)
            noise = ops.cast(noise * self.optimizer.learning_rate, self.kernel.dtype)
            return [g + noise if v is self.kernel else g for g, v in pairs]

    assert testing.check_clipper("noisy_head") is None


def test_a_cache_and_the_dtypes_of_keras_own_clip_are_no_faults():
    @ga.register_clipper("plain")
    class Plain(ga.Clipper):
        limit = None

        def clip(self, gradients, variables):
            self.limit = self.limit or 1 / len(variables)
            return [ops.clip(g, -self.limit, self.limit) for g in gradients]

    assert testing.check_clipper("plain") is None


@only_on("tensorflow", because="only there does a trace not know its batch size")
def test_a_layer_that_reads_its_batch_size_as_a_number_fails_in_a_model(only):
    class Reshapes(layers.Layer):
        def call(self, x):
            return ops.reshape(x, (x.shape[0] + 0, *ops.shape(x)[1:]))

        def compute_output_shape(self, shape):
            return shape

    only(_normalization, "trains_in_a_model")
    found = broken_clauses(testing.check_normalization, lambda x, steps: Reshapes())
    assert found == ["trains_in_a_model"]


def test_one_error_lists_every_broken_clause():
    def nameless(gradients, _):
        return [ops.cast(g, "float32") for g in gradients]

    assert broken_clauses(testing.check_clipper, nameless) == [
        "keeps_dtypes",
        "survives_saving",
    ]


class Custom(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


class Boastful(Custom):
    accumulates_exactly = True


def custom(function):
    return lambda layer, steps: Custom(function)


def counting(layer, steps):
    calls = itertools.count()
    return Custom(lambda x: x + next(calls))


def resets(layer, steps):
    layer.gamma.assign(layer.gamma * 0)
    return layer


BAD_NORMALIZATIONS = {
    "keeps_name_and_flag": lambda layer, steps: layers.Identity(name=layer.name),
    "keeps_shape_and_dtype": lambda layer, steps: layers.Flatten(),
    "leaves_source_alone": resets,
    "finite_on_one_sample": custom(lambda x: x / ops.std(x)),
    "independent_at_inference": custom(lambda x: x - ops.mean(x, 0)),
    "same_when_compiled": counting,
    "trains_in_a_model": custom(lambda x: x if len(x.shape) > 2 else x[:, :, :]),
    "exact_if_it_says_so": lambda layer, steps: Boastful(lambda x: x - ops.mean(x, 0)),
    "survives_saving": custom(ops.tanh),
}


@pytest.mark.parametrize("clause", cases(BAD_NORMALIZATIONS))
def test_each_normalization_clause_can_fail(clause, only):
    only(_normalization, clause)
    assert broken_clauses(testing.check_normalization, BAD_NORMALIZATIONS[clause]) == [
        clause
    ]


class Opaque(keras.optimizers.SGD):
    pass


def keras_built_in(target, *, steps):
    return type(target).from_config(
        {**target.get_config(), "gradient_accumulation_steps": steps}
    )


def grows(target, *, steps):
    target.add(layers.Dense(2))
    return target


BAD_STRATEGIES = {
    "keeps_kind": lambda target, steps: [target],
    "adds_no_weights": grows,
    "exact": keras_built_in,
    "unwraps": lambda target, steps: Opaque(),
    "survives_saving": lambda target, steps: Opaque(),
}


@pytest.mark.parametrize("clause", BAD_STRATEGIES)
def test_each_strategy_clause_can_fail(clause, only):
    ga.register_strategy("bad")(BAD_STRATEGIES[clause])
    only(_strategy, clause)
    assert broken_clauses(testing.check_strategy, "bad") == [clause]


@pytest.mark.parametrize(
    ("module", "plugins", "page"),
    [
        (_clipper, BAD_CLIPPERS, "clipper"),
        (_normalization, BAD_NORMALIZATIONS, "normalization"),
        (_strategy, BAD_STRATEGIES, "strategy"),
    ],
)
def test_the_code_these_tests_and_the_manual_name_the_same_clauses(
    module, plugins, page
):
    text = (ROOT / "docs" / "contracts" / f"{page}.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)
    assert [clause.__name__ for clause in module.CLAUSES] == list(plugins) == documented

"""A wrapped keras-hub task does what the plain one does, and exports the same files."""

import inspect
import json
import re
import string
from pathlib import Path

import keras
import numpy as np
import pytest

import gradient_accumulator as ga
from tests.shared.oracle import ROOT, assert_exact, fit, flat, fresh, normal, run_python
from tests.shared.saving import assert_alike

# It imports only on Keras 3.15, which the extra `language` installs.
hub = pytest.importorskip("keras_hub", exc_type=ImportError)
pytestmark = pytest.mark.slow
TEXTS = [
    f"{a} is {b}." for a in ("One", "A window", "It") for b in ("full", "exact")
] * 2
LABELS = [0, 1, 1] * 4


def language_model(length=16):
    symbols = ["<|endoftext|>", "Ġ", "is", *string.ascii_letters, "."]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = hub.models.GPT2Tokenizer(vocabulary, merges=["i s"])
    backbone = hub.models.GPT2Backbone(len(symbols), 1, 2, 8, 8, 0.0, length)
    preprocessor = hub.models.GPT2CausalLMPreprocessor(
        tokenizer, sequence_length=length
    )
    return hub.models.GPT2CausalLM(backbone, preprocessor)


def classifier(change=lambda backbone: backbone):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "is", "full", "One", "."]
    tokenizer = hub.models.BertTokenizer(words)
    preprocessor = hub.models.BertTextClassifierPreprocessor(tokenizer, 8)
    backbone = change(hub.models.BertBackbone(len(words), 1, 2, 8, 8, 0.0, 8))
    return hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)


def pair(build, prepare=lambda model: None, options=None, **compiling):
    """The plain task and a wrapped one, each with its batch size."""
    wrapped = ga.get_accumulator("model", fresh(build), steps=3, **options or {})
    models = fresh(build), wrapped
    for model in models:
        fresh(lambda model=model: prepare(model))
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=True, **compiling)
    return list(zip(models, (6, 2), strict=True))


def summary(model):
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    return re.sub(r"[^\d,]+|_\d+", "", "".join(lines[-1:]))[-30:]


def test_a_language_model_under_the_optimizer_strategy():
    goal, model = fresh(language_model), fresh(language_model)
    start = flat(goal)
    goal.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    optimizer = ga.get_accumulator("optimizer", keras.optimizers.SGD(0.1), steps=3)
    model.compile(optimizer, run_eagerly=True)
    for one, size in ((goal, 6), (model, 2)):
        one.fit(TEXTS[:10], batch_size=size, verbose=0)
        for first in range(0, 6, size):
            one.train_on_batch(TEXTS[first : first + size])
    assert_exact(model, goal, start)


def test_a_language_model():
    results, models = [], pair(language_model, sampler="greedy")
    for model, size in models:
        options = {"batch_size": size, "verbose": 0}
        history = model.fit(TEXTS, **options).history
        for start in range(0, 6, size):
            model.train_on_batch(TEXTS[start : start + size])
        x = model.preprocess_samples(TEXTS[:2])[0]
        results.append(
            [
                history,
                model.test_on_batch(TEXTS),
                model.predict_on_batch(TEXTS),
                model.score(x["token_ids"], x["padding_mask"]),
                model.generate("One is", max_length=12),
                model.make_generate_function() is model.generate_function,
                model.has_task_weights(),
                sorted(model.presets),
                summary(model),
            ]
        )
    assert_alike(*results)
    assert_exact(models[1][0], models[0][0], 0)


def test_int8_and_lora_from_strings_are_trimmed_exactly(cuts):
    def prepare(model):
        model.backbone.quantize("int8")
        model.backbone.enable_lora(2)

    models = pair(lambda: language_model(32), prepare, {"trim_padding": True})
    start = flat(models[0][0])
    logs = [x.fit(TEXTS, batch_size=size, verbose=0).history for x, size in models]
    assert_exact(models[1][0], models[0][0], start)
    assert_alike(*logs)
    assert max(cuts[0]) < 32


def test_the_guide_runs(tmp_path, monkeypatch, cuts, chunks):
    """A tiny preset stands in for the one that the page downloads."""
    monkeypatch.chdir(tmp_path)
    language_model(64).save_to_preset("tiny")
    page = (ROOT / "docs" / "guides" / "language-models.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    names = {}
    exec(code.replace("hf://distilbert/distilgpt2", "tiny"), names)
    # The two programs with a second model don't trim their three windows each.
    assert sum(max(window) == 64 for window in cuts) == 6 < len(cuts)
    assert sum(x.name == "totals" and x.chunks_head for x in chunks.routes) == 6
    assert type(names["tuned"]) is hub.models.GPT2CausalLM


def files(folder):
    found = {str(x.relative_to(folder)) for x in folder.rglob("*")}
    return found, json.loads((folder / "metadata.json").read_text())["tasks"]


LOAD = """
import sys
sys.modules["gradient_accumulator"] = None
import keras_hub
task = keras_hub.models.TextClassifier.from_preset(sys.argv[1])
task.load_task_weights(sys.argv[2])
task.backbone.load_lora_weights(sys.argv[3])
print(*task.predict(["One is full."], verbose=0).ravel())
"""


def test_presets_and_lora_weights_open_without_the_library(tmp_path):
    models = pair(classifier, lambda model: model.backbone.enable_lora(2))
    for name, (model, size) in zip(("plain", "wrapped"), models, strict=True):
        model.save_to_preset(tmp_path / name)
        model.fit(TEXTS, LABELS, size, verbose=0, class_weight={0: 2.0, 1: 1.0})
    assert_exact(model, models[0][0], 0)
    assert_alike(*(one.evaluate(TEXTS, LABELS, 5, verbose=0) for one, _ in models))
    assert files(tmp_path / "wrapped") == files(tmp_path / "plain")
    paths = [tmp_path / x for x in ("wrapped", "task.weights.h5", "a.lora.h5")]
    model.save_task_weights(paths[1])
    model.backbone.save_lora_weights(paths[2])
    found = list(map(float, run_python(LOAD, *paths).split()))
    assert_alike(found, model.predict(["One is full."], verbose=0).ravel().tolist())
    assert type(model.from_preset(str(paths[0]))) is hub.models.BertTextClassifier


@pytest.mark.parametrize("strategy", ["model", "layer"])
def test_a_backbone_that_accumulates(strategy, tmp_path):
    task = classifier(lambda x: ga.get_accumulator(strategy, x, micro_batch_size=2))
    with pytest.warns(UserWarning, match="preset will need gradient_accumulator"):
        task.save_to_preset(tmp_path / "task")
    task.backbone.save_to_preset(tmp_path / "backbone")
    assert "gradient_acc" not in (tmp_path / "backbone" / "config.json").read_text()
    assert files(tmp_path / "backbone")[1]


def test_a_task_is_saved_and_rebuilt_with_its_settings(tmp_path):
    _, (model, _) = pair(classifier)
    model.save(tmp_path / "a.keras")
    rebuilt = type(model).from_config(model.get_config())
    for one in (keras.saving.load_model(tmp_path / "a.keras"), rebuilt):
        assert (one.steps, one.preprocessor.sequence_length) == (3, 8)


def test_an_export_to_transformers_is_the_plain_models():
    """So the exporter, which goes by the class, sees no wrapper."""
    _, (model, _) = pair(language_model)
    assert model.export_to_transformers == ga.unwrap(model).export_to_transformers


def image_classifier(family):
    shape = {"image_shape": (16, 16, 3)}
    if family == "ResNet":
        stacks = [64], [1], [1]
        backbone = hub.models.ResNetBackbone([64], [3], *stacks, "basic_block", **shape)
    else:
        stacks = [[8]], [1], [[8]], [[3]], [[1]], [[None]], [["relu"]], [[1]]
        ends = {"input_num_filters": 8, "output_num_filters": 8, "depthwise_filters": 8}
        backbone = hub.models.MobileNetBackbone(
            *stacks,
            **{"input_activation": "relu", "output_activation": "relu"},
            **{"depthwise_stride": 1, "depthwise_residual": False},
            **{"last_layer_filter": 8, "squeeze_and_excite": None, **ends, **shape},
        )
    converter = hub.layers.ImageConverter((16, 16), scale=0.5)
    preprocessor = hub.models.ImageClassifierPreprocessor(converter)
    return hub.models.ImageClassifier(backbone, 2, preprocessor)


IMAGES = normal(6, 20, 20, 3), np.array(LABELS[:6])
FAMILIES = pytest.mark.parametrize("family", ["ResNet", "MobileNet"])


@FAMILIES
def test_exact_batch_reads_a_tasks_graph(family, capsys):
    models = pair(
        lambda: image_classifier(family), options={"normalization": "exact_batch"}
    )
    start = flat(models[0][0])
    for model, size in models:
        fit(model, IMAGES, size)
    assert_exact(models[1][0], models[0][0], start, 1e-4)
    told = capsys.readouterr().out
    assert "exact_batch: level by level" in told
    assert "sweeps" not in told


def layer_norm(layer, steps):
    return keras.layers.LayerNormalization()


@pytest.mark.parametrize(
    ("family", "normalization"), [("ResNet", layer_norm), ("MobileNet", "group")]
)
def test_a_task_is_converted_trained_and_saved(family, normalization, tmp_path):
    def build():
        return image_classifier(family)

    goal = fresh(
        lambda: ga.get_accumulator("layer", build(), normalization=normalization)
    )
    goal.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    _, (model, _) = pair(build, options={"normalization": normalization})
    assert "moving_mean" not in {v.name for v in model.weights}
    assert isinstance(model.backbone, getattr(hub.models, f"{family}Backbone"))
    start = flat(goal)
    fit(goal, IMAGES, 6)
    fit(model, IMAGES, 2)
    assert_exact(model, goal, start)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert_exact(loaded, model, start, 0)
    assert_alike(*(x.predict(IMAGES[0], verbose=0) for x in (loaded, goal)))
    with pytest.raises(ValueError, match="layers were replaced"):
        model.save_to_preset(tmp_path / "preset")


def test_every_public_method_is_used_here():
    classes = [x for x in hub.models.GPT2CausalLM.__mro__ if "hub" in x.__module__]
    members = (item for cls in classes for item in vars(cls).items())
    names = {name for name, x in members if inspect.isroutine(x) and name[0] != "_"}
    used = set(re.findall(r"\.(\w+)", Path(__file__).read_text()))
    inner = {"build", "call_with_cache", "generate_step"}
    assert len(names) > 15
    assert names - used == {*inner, "get_quantization_layer_structure"}


SHARDED = """
from examples import model_parallel as example
from tests.shared.oracle import assert_exact, flat
from tests.shared.sharding import assert_sums_are_cut_as

goal = example.gemma()
start = flat(goal)
example.train(goal, example.STEPS * example.BATCH_SIZE)
model = example.sharded()
assert_exact(model, goal, start)
assert_sums_are_cut_as(model)
table = model.backbone.token_embedding.embeddings.value
assert [x.data.size for x in table.addressable_shards] == [table.size // 4] * 4
"""


def test_a_model_that_its_layout_map_cuts_over_four_devices():
    pytest.importorskip("jax")
    run_python(SHARDED, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="4", XLA_FLAGS="")

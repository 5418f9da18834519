import sys
import textwrap

import keras
import pytest

import gradient_accumulator as ga
from gradient_accumulator.clippers._contract import registry as clippers
from tests.shared.oracle import STRATEGIES, accumulating, flat, normal

KINDS = pytest.mark.parametrize(
    ("register", "names"),
    [
        (ga.register_clipper, ga.list_clippers),
        (ga.register_normalization, ga.list_normalizations),
        (ga.register_strategy, ga.list_strategies),
    ],
)


def test_the_built_in_names():
    assert ga.list_strategies() == ["layer", "model", "optimizer"]
    assert ga.list_normalizations() == ["batch", "exact_batch", "frozen", "group"]
    assert {"adaptive", "auto", "global_norm", "norm", "value"} <= {*ga.list_clippers()}


def run_cell(register, source="def plugin(a, b): return a"):
    exec(f"@register('mine')\n{source}", {"register": register, "__name__": "__main__"})


@KINDS
def test_a_duplicate_is_an_error_but_a_cell_may_run_again(register, names):
    run_cell(register)
    run_cell(register, "def plugin(a, b): return b")
    assert "mine" in names()
    with pytest.raises(
        ValueError, match=r"'mine' is taken by `__main__.plugin`.*overwrite"
    ):
        run_cell(register, "def other(a, b): return a")
    register("mine", overwrite=True)(lambda a, b: a)
    with pytest.raises(ValueError, match="taken"):
        register("mine")(lambda a, b: b)


@KINDS
def test_a_plugin_is_validated_before_it_is_registered(register, names):
    for plugin in (3, lambda: None):
        with pytest.raises(TypeError, match="'mine' must be a function"):
            register("mine")(plugin)
    with pytest.raises(TypeError, match=r"`name`.*@register_"):
        register(lambda a, b: a)
    assert "mine" not in names()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, source, **entry_points):
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        groups = (f"[gradient_accumulator.{g}]\n{e}\n" for g, e in entry_points.items())
        (info / "entry_points.txt").write_text("".join(groups))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, module, raising=False)

    return install


def test_installed_plugins_are_listed_and_imported_only_when_asked_for(install):
    source = """
        import gradient_accumulator as ga
        @ga.register_clipper("halve")
        def halve(gradients, variables): return [g / 2 for g in gradients]
        def same(layer, steps): return layer
        def twice(target): return ga.get_accumulator("optimizer", target, steps=2)
    """
    entries = {"clippers": "halve = good:halve", "normalizations": "same = good:same"}
    install("good", source, strategies="twice = good:twice", **entries)
    assert "halve" in ga.list_clippers()
    assert "same" in ga.list_normalizations()
    assert "twice" in ga.list_strategies()
    with pytest.raises(ValueError, match="installed `good:halve`"):
        ga.register_clipper("halve")(lambda gradients, variables: gradients)
    assert "good" not in sys.modules
    assert flat(ga.get_clipper("halve")([normal(1) * 0 + 3], [None])).tolist() == [1.5]
    assert ga.get_accumulator("twice", "sgd").steps == 2
    assert ga.get_normalization("same").name == "same"


def test_a_broken_or_ambiguous_plugin_is_named_and_breaks_nothing_else(install):
    install(
        "broken", "import absent_package", clippers="bad = broken:f\nboth = broken:f"
    )
    install("rival", "", clippers="both = rival:f")
    with pytest.raises(ImportError, match=r"'bad' \(`broken:f`\).*absent_package"):
        ga.get_clipper("bad")
    with pytest.raises(ValueError, match=r"claimed by.*broken:f.*rival:f"):
        ga.get_clipper("both")
    assert "bad" in ga.list_clippers()
    assert ga.get_clipper("norm").limit == 1


@STRATEGIES
def test_a_plugin_is_saved_by_name_and_missed_by_name(strategy, tmp_path, monkeypatch):
    def scale(gradients, variables, *, by=1.0):
        return [gradient * by for gradient in gradients]

    path = tmp_path / "a.keras"
    with pytest.raises(ValueError, match=r"no name.*register_clipper"):
        accumulating(strategy, steps=2, clipper=scale).save(path)
    with monkeypatch.context() as patch:
        patch.setattr(clippers, "_plugins", {})
        ga.register_clipper("scale")(scale)
        accumulating(strategy, steps=2, clipper=ga.get_clipper(scale, by=0.5)).save(
            path
        )
        loaded = keras.saving.load_model(path)
        holder = loaded if strategy == "model" else loaded.optimizer
        assert holder.clipper.get_config() == {"name": "scale", "options": {"by": 0.5}}
    with pytest.raises(ValueError, match=r"'scale'.*install.*register_clipper"):
        keras.saving.load_model(path)

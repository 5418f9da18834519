"""The table of routes. No model runs here, so each case takes a millisecond."""

import itertools
import math
import re

import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradient_accumulator._engine.analysis.dry_run import Calls, DryRun, TermKind
from gradient_accumulator._engine.analysis.facts import Facts, Replan
from gradient_accumulator._engine.analysis.probe import Obstacle
from gradient_accumulator._engine.choose import BUDGET, Options, choose
from tests.shared.oracle import ROOT

MODEL, WEIGHT = keras.Sequential(name="net"), keras.Variable(0.0, name="centre")
NORM = [keras.layers.BatchNormalization(name="norm")]
MEAN = TermKind(keras.losses.Huber(), False, False, True, False, False, False, False)
DICE = MEAN._replace(loss=keras.losses.Dice(), is_known_to_couple=True)
MIXES = Obstacle("mixes samples", is_inexact=True)


def dry_run(term=MEAN, norms=(), **fields):
    network = Calls([], [], list(norms), list(norms))
    base = DryRun(network._replace(terms=[term]), network, [], [], [WEIGHT], {})
    return base._replace(**fields)


def route(**fields):
    """The route of a divided window of a stock model, but for these fields."""
    options = {name: fields.pop(name) for name in Options._fields if name in fields}
    known = {"dry_run": dry_run(), "is_divided": True, **fields}
    return choose(Facts(MODEL, **known), Options(**options))


OWN_LOSS = {"has_opaque_loss": True}
OWN_STEP = {"has_own_step": True}
LARGE = {"output_bytes": BUDGET + 1}
TOO_MUCH = {"slices_keep_too_much": True}
NOT_SUMMABLE = {"dry_run": None, "fails_dry_run": True, "why_not_summable": "it does"}
CANNOT_SLICE = [{"can_join": False}, {"size_error": "4 != 12"}, {"replicas": 2}]
HIDDEN = {**OWN_LOSS, "dry_run": dry_run(has_hidden_output=True)}
PROCESSES = {"replicas": 2, "has_processes": True}

# For each row of the manual's table, by the words that it starts with, its cases.
ROWS = {
    "Your `train_step`, on several": [
        {**OWN_STEP, **PROCESSES},
        {**OWN_STEP, "replicas": 2, "coupled_loss": True},
    ],
    "Your `train_step`, where": [
        {**OWN_STEP, **NOT_SUMMABLE, **why}
        for why in (*CANNOT_SLICE, {"coupled_loss": False})
    ],
    "`coupled_loss=False`": [
        {"coupled_loss": False, **more}
        for more in (
            {"dry_run": dry_run(DICE)},
            OWN_LOSS,
            OWN_STEP,
            {"obstacle": MIXES},
            {**OWN_STEP, **PROCESSES},
        )
    ],
    "Your `train_step`, beyond": [
        {**OWN_STEP, **TOO_MUCH, **NOT_SUMMABLE},
        {**OWN_STEP, **TOO_MUCH, "dry_run": dry_run(layer_state=[WEIGHT])},
    ],
    "A need to slice": [
        step | obstacle
        for step in (OWN_STEP, {"obstacle": MIXES})
        for obstacle in (*CANNOT_SLICE, TOO_MUCH)
    ],
    "Your `train_step`; in": [
        OWN_STEP,
        {"has_own_test": True, "dry_run": None, "coupled_loss": False},
    ],
    "A layer that needs": [{"obstacle": MIXES}, {"obstacle": Obstacle("is odd")}],
    "A loss of yours that calls": [
        {**OWN_LOSS, "dry_run": dry_run(calls_network=True)},
        {**OWN_LOSS, "dry_run": None, "fails_dry_run": True},
        {**OWN_LOSS, "has_shared_output": True},
    ],
    "A subclassed model": [
        {"has_backbone": True, "exact_batch": True, "has_store": True}
    ],
    "`coupled_loss=True` or a coupled": [{**HIDDEN, "coupled_loss": True}],
    "`coupled_loss=True`, or Keras's": [
        {**cause, **more}
        for cause in ({"coupled_loss": True}, {"dry_run": dry_run(DICE)})
        for more in ({}, LARGE | OWN_LOSS, {"replicas": 2})
    ],
    "A loss of yours that reads": [
        HIDDEN,
        {**OWN_LOSS, "check": "differs", "join_failure": "error"},
        {**OWN_LOSS, "loss_differs": True, "join_failure": "padding"},
    ],
    "A loss or metric of yours, beyond": [
        {**OWN_LOSS, **LARGE},
        {**OWN_LOSS, **LARGE, "loss_differs": True},
        {**OWN_LOSS, "join_failure": "memory"},
    ],
    "A loss or metric of yours, in": [
        {**OWN_LOSS, "check": "differs"},
        {**OWN_LOSS, "loss_differs": True},
        {**OWN_LOSS, "needs_gradients": False},
    ],
    "Any other loss": [
        OWN_LOSS,
        {"has_opaque_metrics": True},
        {**OWN_LOSS, "output_bytes": BUDGET, "replicas": 2},
    ],
    "Only Keras's own": [{}, LARGE, {"replicas": 2}],
}


def manual():
    """The first two cells of each row of the table."""
    section = (ROOT / "docs" / "routes.md").read_text().split("\n## ")[1]
    return re.findall(r"^\| (.+?) \| (.+?) \|", section, re.M)[1:]


def test_each_row_of_the_manual_has_cases():
    rows = [step for step, _ in manual()]
    assert len(rows) == len(ROWS)
    assert all(map(str.startswith, rows, ROWS))


@pytest.mark.parametrize("name", ROWS)
def test_the_manuals_table(name):
    (cell,) = (cell for step, cell in manual() if step.startswith(name))
    for case in ROWS[name]:
        if cell == "an error":
            with pytest.raises(
                ValueError, match=r"micro_batch_size|device|coupled_loss"
            ):
                route(**case)
            continue
        chosen = route(**case)
        assert cell.startswith(f"**{chosen.name}**"), case
        assert ("checked on every window" in cell) == (chosen.check == "loss"), case
        assert chosen.check == "spot" or "spot-checked" not in cell, case


@pytest.mark.parametrize(
    ("case", "budget"),
    [
        (OWN_STEP, BUDGET),
        ({**OWN_STEP, "coupled_loss": True}, math.inf),
        ({**OWN_STEP, **TOO_MUCH, **NOT_SUMMABLE}, math.inf),
        ({**OWN_LOSS, **LARGE}, BUDGET),
        ({**OWN_LOSS, "join_failure": "memory", "unjoinable_bytes": 80}, 40),
    ],
)
def test_what_a_route_may_keep(case, budget):
    assert route(**case).budget == budget


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, []),
        ({"dry_run": dry_run(norms=NORM)}, ["'norm'"]),
        ({"dry_run": dry_run(norms=NORM), "is_divided": False}, []),
        ({"dry_run": dry_run(norms=NORM), "exact_batch": True}, []),
        ({"dry_run": dry_run(DICE)}, []),
        ({"dry_run": dry_run(DICE), "coupled_loss": False}, ["'dice'"]),
        ({"dry_run": dry_run(DICE), "is_replayable": False}, ["SeedGenerator"]),
        ({"is_replayable": False}, []),
        ({"obstacle": MIXES, "replicas": 2}, ["mixes samples"]),
        ({"obstacle": Obstacle("is odd"), "replicas": 2}, []),
        ({**OWN_STEP, "can_join": False}, ["can't be joined"]),
        ({**OWN_STEP, "size_error": "4 != 12"}, ["4 != 12"]),
        ({**OWN_LOSS, **LARGE, "loss_differs": True}, ["too many to keep"]),
        ({**OWN_LOSS, "join_failure": "padding"}, ["further padding"]),
        ({"inexact_layers": NORM}, ["'norm' says"]),
        ({"unpooled_layers": NORM}, []),
        ({"unpooled_layers": NORM, "replicas": 2}, ["doesn't pool"]),
    ],
)
def test_what_a_route_warns_of(case, words):
    pairs = zip(words, route(**case).warnings, strict=True)
    assert all(word in warning for word, warning in pairs)


@pytest.mark.parametrize(
    ("case", "way", "why"),
    [
        ({}, "levels", None),
        ({"has_store": False}, "sweeps", None),
        ({"exact_batch": False}, None, None),
        ({"has_room_for_levels": False}, "sweeps", "there is no room to store a level"),
        ({"why_unreadable": "it is odd"}, "sweeps", "it is odd"),
        (
            {"dry_run": dry_run(norms=NORM, calls_before_loss=Calls([], [], [], []))},
            "sweeps",
            "the loss calls batch norm",
        ),
        (
            {"dry_run": dry_run(norms=NORM, has_hidden_output=True)},
            "sweeps",
            "the loss reads a tensor that the model doesn't return",
        ),
        (
            {
                "dry_run": dry_run(
                    norms=NORM, calls_before_loss=Calls([MEAN], [], NORM, NORM)
                )
            },
            "sweeps",
            "a layer calls a loss of Keras's",
        ),
    ],
)
def test_how_exact_batch_norm_goes(case, way, why):
    exact = {"dry_run": dry_run(norms=NORM), "exact_batch": True, "has_store": True}
    chosen = route(**exact | case)
    assert (chosen.batch_norm, chosen.why_sweeps) == (way, why)
    assert "batch norm ('norm')" in chosen.why_no_trimming


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, None),
        (OWN_LOSS, None),
        ({"is_traced": False}, "isn't compiled"),
        ({"dry_run": dry_run(norms=NORM)}, "batch norm spans them"),
        ({"dry_run": dry_run(layer_state=[WEIGHT])}, "has state"),
        ({**OWN_LOSS, "coupled_loss": False}, "may compare"),
        ({**OWN_STEP, "coupled_loss": False}, "its own `train_step`"),
        ({"obstacle": MIXES, "coupled_loss": False}, "mixes samples"),
        ({"is_sharded": True}, "sharded"),
        ({"runs_per_device": False}, "one device's share"),
    ],
)
def test_whether_each_of_jaxs_devices_has_a_sum(case, words):
    chosen = route(spans_devices=True, **case)
    assert chosen.per_device == (words is None)
    assert words is None or words in chosen.notes[-1]


def test_jax_on_several_processes_must_compile():
    with pytest.raises(ValueError, match="jit_compile=True"):
        route(replicas=2, has_processes=True, is_stateless=True, is_traced=False)


def test_a_failed_check_counts_only_if_the_cache_has_run():
    facts = Facts(MODEL).with_(Replan(check="differs"))
    assert facts.for_next_window().loss_differs
    given_up = facts.with_(Replan(join_failure="error")).for_next_window()
    assert (given_up.loss_differs, given_up.check) == (False, None)


def findings(chosen):
    """All that running this route can raise as a `Replan`."""
    if chosen.name == "slice":
        yield {"size_error": "4 != 12"}
        yield from [TOO_MUCH] * (chosen.budget < math.inf)
        yield from [{"needs_host": True}] * chosen.is_compiled
        return
    if chosen.check == "loss":
        yield from ({"check": result} for result in ("differs", "inconclusive"))
    if chosen.falls_back != "never":
        yield from ({"join_failure": why} for why in ("padding", "memory", "error"))
    if chosen.batch_norm == "levels":
        yield from ({"has_room_for_levels": False}, {"why_unreadable": "it is odd"})
    if not chosen.why_no_trimming:
        yield {"why_untrimmable": "it is odd"}


FLAGS = ["has_own_step", "has_opaque_loss", "has_opaque_metrics", "has_shared_output"]
FLAGS += ["has_backbone", "loss_differs", "exact_batch", "has_store", "can_join"]
CASES = st.fixed_dictionaries(
    dict.fromkeys([*FLAGS, "is_divided", "needs_gradients"], st.booleans())
    | {
        "coupled_loss": st.sampled_from(["auto", True, False]),
        "obstacle": st.sampled_from([None, MIXES]),
        "output_bytes": st.sampled_from([0, BUDGET + 1]),
        "dry_run": st.builds(
            dry_run,
            st.sampled_from([MEAN, DICE]),
            st.sampled_from([(), NORM]),
            calls_network=st.booleans(),
        ),
    }
)


@settings(max_examples=300)
@given(CASES, st.randoms())
def test_replanning_ends_as_no_route_comes_twice(case, random):
    taken = [route(**case)]
    while possible := list(findings(taken[-1])):
        case = case | random.choice(possible)
        taken.append(route(**case))
        assert all(a != b for a, b in itertools.combinations(taken, 2))

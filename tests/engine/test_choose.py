"""The table of routes. No model runs here, so each case takes a millisecond."""

import itertools
import re

import keras
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gradient_accumulator._engine.analysis.dry_run import Calls, DryRun, TermKind
from gradient_accumulator._engine.analysis.facts import Facts, Replan
from gradient_accumulator._engine.analysis.verdicts import Obstacle
from gradient_accumulator._engine.choose import BUDGET, choose
from gradient_accumulator._engine.route import Options
from tests.shared.oracle import ROOT

MODEL, WEIGHT = keras.Sequential(name="net"), keras.Variable(0.0, name="centre")
NORM = [keras.layers.BatchNormalization(name="norm")]
MEAN = TermKind(keras.losses.Huber(), False, False, True, False, False, False)
DICE = MEAN._replace(loss=keras.losses.Dice(), is_known_to_couple=True)
MIXES = Obstacle("mixes samples")


def dry_run(term=MEAN, norms=(), **fields):
    network = Calls([], [], list(norms))
    base = DryRun(network._replace(terms=[term]), network, [], [], [WEIGHT], {})
    return base._replace(**fields)


def route(**fields):
    """The route of a divided window of a stock model, but for these fields."""
    options = {name: fields.pop(name) for name in Options._fields if name in fields}
    known = {"dry_run": dry_run(), "is_divided": True, **fields}
    return choose(Facts(MODEL, **known), Options(**options))


BATCH = {"batch_norm_mode": "batch"}
BAGS = {"dry_run": dry_run(norms=NORM), "bag_norms": dict.fromkeys(NORM)}
OWN_LOSS = {"has_opaque_loss": True}
OWN_STEP = {"has_own_step": True}
LARGE = {"output_bytes": BUDGET + 1, "layer_bytes": BUDGET + 1}
UNEVEN = {"is_uneven": True}
NO_TOTALS = {"why_no_totals": "sorts the batch"}
ADDS_LOSS = {"obstacle": Obstacle("calls `add_loss`", may_be_totals=True)}
TEACHER = {**OWN_LOSS, "dry_run": dry_run(calls_network=True)}
NOT_SUMMABLE = {"dry_run": None, "fails_dry_run": True, "why_not_summable": "it does"}
ONE_SIZE = {"size_error": "4 != 12"}
HIDDEN = {**OWN_LOSS, "dry_run": dry_run(has_hidden_output=True)}
PROCESSES = {"replicas": 2, "has_processes": True}
REPLICAS = [{"replicas": 2}, PROCESSES]
JAX_PROCESSES = {**PROCESSES, "is_stateless": True}
CANNOT_SLICE = [{"can_join": False}, JAX_PROCESSES]
COUPLING = [OWN_LOSS, {"has_opaque_metrics": True}, {"dry_run": dry_run(DICE)}]

# For each row of the manual's table, by the words that it starts with, its cases.
ROWS = {
    "`coupled_loss=False`, around": [
        {**OWN_STEP, **more, "coupled_loss": False}
        for more in (NOT_SUMMABLE, {"dry_run": dry_run(norms=NORM)})
    ],
    "`coupled_loss=False`, except": [
        {"coupled_loss": False, **more}
        for more in (*COUPLING, OWN_LOSS | LARGE, OWN_STEP, OWN_STEP | PROCESSES)
    ],
    "A function of totals": [
        *(code | why for code in (*COUPLING, TEACHER) for why in (LARGE, UNEVEN)),
        *(ADDS_LOSS | why for why in (LARGE, UNEVEN, *CANNOT_SLICE, *REPLICAS)),
        {**OWN_LOSS, **LARGE, "coupled_loss": True},
        {**OWN_LOSS, **UNEVEN, "counts_padding": True, "join_failure": True},
        HIDDEN,
    ],
    "Your `train_step`, or a layer": [
        *(x | why for x in (OWN_STEP, {"obstacle": MIXES}) for why in CANNOT_SLICE),
        OWN_STEP | ONE_SIZE,
        {"obstacle": MIXES, **ONE_SIZE},
        ADDS_LOSS | NO_TOTALS | JAX_PROCESSES,
    ],
    "Your `train_step`; in": [
        OWN_STEP,
        *(OWN_STEP | more for more in (LARGE, *REPLICAS)),
        {"has_own_test": True, "dry_run": None, "coupled_loss": False},
    ],
    "A layer that needs": [
        {"obstacle": MIXES, **LARGE},
        {"obstacle": Obstacle("is odd")},
        ADDS_LOSS,
        *(ADDS_LOSS | more | NO_TOTALS for more in (LARGE, *REPLICAS)),
        *({"obstacle": MIXES, **more} for more in REPLICAS),
    ],
    "Batch norm on": [BAGS, BAGS | OWN_LOSS],
    "A layer that draws": [
        {"draws_elsewhere": True, **more}
        for more in (
            {"coupled_loss": True},
            {**OWN_LOSS, "check": "differs"},
            {"dry_run": dry_run(norms=NORM)},
        )
    ],
    "A loss of yours that calls": [
        TEACHER,
        TEACHER | LARGE | NO_TOTALS,
        {**OWN_LOSS, "dry_run": None, "fails_dry_run": True},
        {**OWN_LOSS, "has_shared_output": True},
    ],
    "A loss of yours that reads": [HIDDEN | NO_TOTALS],
    "`coupled_loss=True`, or Keras's": [
        {**cause, **more}
        for cause in ({"coupled_loss": True}, {"dry_run": dry_run(DICE)})
        for more in ({}, LARGE | NO_TOTALS, {"replicas": 2})
    ],
    "A loss or metric of yours, with": [
        OWN_LOSS | LARGE | NO_TOTALS,
        TEACHER | NO_TOTALS | PROCESSES,
        {**OWN_LOSS, "check": "differs"},
        {**OWN_LOSS, "loss_differs": True},
        {**OWN_LOSS, "needs_gradients": False},
    ],
    "Any other loss": [
        OWN_LOSS,
        {"has_opaque_metrics": True},
        {**OWN_LOSS, "output_bytes": BUDGET, "replicas": 2},
        {**OWN_LOSS, **UNEVEN, "counts_padding": True},
    ],
    "Only Keras's own": [
        {},
        BAGS | BATCH,
        BAGS | {"can_join": False},
        LARGE,
        UNEVEN,
        {"replicas": 2},
        {"draws_elsewhere": True},
    ],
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
        assert ("checked on every window" in cell) == chosen.is_checked, case


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"dry_run": dry_run(DICE), "is_replayable": False}, "SeedGenerator"),
        ({"unpooled_layers": NORM, "replicas": 2}, "doesn't pool"),
        (
            {"has_own_test": True, "dry_run": None, "can_join": False},
            "validation_batch",
        ),
        (
            {**OWN_LOSS, "has_shared_output": True, **NO_TOTALS, **PROCESSES},
            "own share",
        ),
    ],
)
def test_other_refusals(case, words):
    with pytest.raises(ValueError, match=words):
        route(**case)


def test_only_replicas_that_sum_their_gradients_say_so():
    assert "bare mean counts 2 times" in route(**OWN_STEP, replicas=2).announcement
    assert route(**OWN_STEP | PROCESSES).announcement is None
    assert route(**OWN_STEP).announcement is None


def test_only_a_large_cache_says_beforehand_what_it_keeps():
    assert "keeps 4.0 MB" in route(**OWN_LOSS | LARGE | NO_TOTALS).announcement
    assert route(**OWN_LOSS, loss_differs=True).announcement is None
    assert route(**OWN_LOSS | LARGE).announcement is None


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, []),
        ({"dry_run": dry_run(norms=NORM)}, []),
        ({"dry_run": dry_run(norms=NORM), **BATCH}, []),
        ({"dry_run": dry_run(DICE)}, []),
        ({"dry_run": dry_run(DICE), "coupled_loss": False}, ["'dice'"]),
        ({"is_replayable": False}, []),
        ({"obstacle": MIXES, **ONE_SIZE, "has_stateful_rnn": True}, []),
        ({"inexact_layers": NORM}, ["'norm' says"]),
        ({"unpooled_layers": NORM}, []),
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
        (BATCH, None, None),
        ({"has_room_for_levels": False}, "sweeps", "there is no room to store a level"),
        ({"why_unreadable": "it is odd"}, "sweeps", "it is odd"),
        (
            {"dry_run": dry_run(norms=NORM, calls_before_loss=Calls([], [], []))},
            "sweeps",
            "the loss calls batch norm",
        ),
        (
            {"dry_run": dry_run(norms=NORM, has_hidden_output=True)},
            "sweeps",
            "the loss reads a tensor that the model doesn't return",
        ),
        (
            {"dry_run": dry_run(norms=NORM, calls_before_loss=Calls([MEAN], [], NORM))},
            "sweeps",
            "a layer calls a loss of Keras's",
        ),
    ],
)
def test_how_exact_batch_norm_goes(case, way, why):
    exact = {"dry_run": dry_run(norms=NORM), "has_store": True}
    chosen = route(**exact | case)
    assert (chosen.batch_norm, chosen.why_sweeps) == (way, why)
    assert "batch norm ('norm')" in chosen.why_no_trimming


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, None),
        (OWN_LOSS, None),
        ({"is_traced": False}, "isn't compiled"),
        ({"dry_run": dry_run(norms=NORM)}, None),
        ({"dry_run": dry_run(norms=NORM), **BATCH}, "batch norm spans them"),
        ({"dry_run": dry_run(layer_state=[WEIGHT])}, "has state"),
        ({**OWN_LOSS, "coupled_loss": False}, "may compare"),
        ({**OWN_STEP, "coupled_loss": False}, "its own `train_step`"),
        (ADDS_LOSS | LARGE, "`add_loss`"),
        (TEACHER | LARGE, "apart from the network"),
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
    given_up = facts.with_(Replan(join_failure=True)).for_next_window()
    assert (given_up.loss_differs, given_up.check) == (False, None)


def findings(chosen):
    """All that running this route can raise as a `Replan`."""
    if chosen.name == "slice":
        yield {"size_error": "4 != 12"}
        yield from [{"needs_host": True}] * chosen.is_compiled
        return
    if chosen.is_checked:
        yield from ({"check": result} for result in ("differs", "inconclusive"))
    if chosen.name == "totals":
        yield from [NO_TOTALS, *[{"counts_padding": True}] * chosen.may_join]
    if chosen.name == "cache" and chosen.falls_back:
        yield {"join_failure": True}
    if chosen.batch_norm == "levels":
        yield from ({"has_room_for_levels": False}, {"why_unreadable": "it is odd"})
    if not chosen.why_no_trimming:
        yield {"why_untrimmable": "it is odd"}


FLAGS = ["has_own_step", "has_opaque_loss", "has_opaque_metrics", "has_shared_output"]
FLAGS += ["loss_differs", "has_store", "is_uneven"]
CASES = st.fixed_dictionaries(
    dict.fromkeys([*FLAGS, "is_divided", "needs_gradients"], st.booleans())
    | {
        "coupled_loss": st.sampled_from(["auto", True, False]),
        "batch_norm_mode": st.sampled_from([None, "batch", "exact_batch"]),
        "obstacle": st.sampled_from([None, MIXES, ADDS_LOSS["obstacle"]]),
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
    # That is refused at once, so there is nothing to replan.
    is_vouched_step = case["has_own_step"] and case["coupled_loss"] is False
    is_exact = (
        case["dry_run"].calls.pooled_layers and case["batch_norm_mode"] != "batch"
    )
    assume(not (is_vouched_step and is_exact))
    taken = [route(**case)]
    while possible := list(findings(taken[-1])):
        case = case | random.choice(possible)
        try:
            taken.append(route(**case))
        except ValueError:
            return
        assert all(a != b for a, b in itertools.combinations(taken, 2))

"""The measurements that each suite is made of, and how one is run."""

import itertools
import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

MODELS = [
    "ResNet-50",
    "3D U-Net",
    "DistilGPT-2",
    "Qwen",
    "Two towers",
    "Recommender",
    "GAN",
]
TASKS = ["Llama", "Gemma", "T5", "SwinUNETR"]
REMAT_MODELS = ["DistilGPT-2", "3D U-Net"]
PEAKS = ["model", "built-in", "large batch"]
# The MB under which the suite `remat` finds the largest sample.
REMAT_CAP = 384
# The prompt's share of a text, whether texts are padded, and whether LoRA is on.
HEAD_CASES = {
    "LoRA, half is a prompt": (0.5, False, True),
    "And padded, with `trim_padding`": (0.5, True, True),
    "All weights, all positions": (0.0, False, False),
}


class Job(NamedTuple):
    """A call of the module's `measure`, in a process of its own."""

    backend: str
    module: str
    arguments: dict[str, Any]
    counts_memory: bool = False
    # Only a timing needs the machine to itself.
    is_timed: bool = True


class JobFailed(RuntimeError):
    """A job's process has ended with an error."""


def run(job: Job, quick: bool) -> list[dict[str, Any]]:
    code = (
        f"import json; from benchmarks.{job.module} import measure; "
        f"print('\\n' + json.dumps(measure(quick={quick}, **{job.arguments!r})))"
    )
    setup = job.arguments.get("setup")
    environment = os.environ | {
        "KERAS_BACKEND": job.backend,
        "TF_CPP_MIN_LOG_LEVEL": "3",
        # Left to itself, TensorFlow turns oneDNN on for some processors only.
        "TF_ENABLE_ONEDNN_OPTS": str(int(setup == "oneDNN")),
    }
    if job.counts_memory:
        # Makes the allocator return freed blocks, so that the peak is of live memory.
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    if not job.is_timed:
        # torch's idle threads would otherwise spin, and starve the job beside it.
        environment["OMP_WAIT_POLICY"] = "passive"
    if setup == "no YNNPACK":
        environment["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise JobFailed(f"{job} failed:\n{done.stderr[-4000:]}")
    place: dict[str, Any] = {"backend": job.backend}
    if job.backend == "tensorflow":
        place["onednn"] = setup == "oneDNN"
    rows = json.loads(done.stdout.splitlines()[-1])
    return [place | job.arguments | row for row in rows]


def jobs(suite: str, backends: list[str], quick: bool) -> list[Job]:
    first = backends[0]
    if suite == "models":
        return _models(backends, quick)
    if suite == "speed":
        return _speed(backends, quick)
    if suite == "processes":
        names = ["tiny"] if quick else ["dense", "transformer"]
        others = [backend for backend in backends if backend != "tensorflow"]
        return [Job(b, suite, {"workload": name}) for b in others for name in names]
    # The other suites have no code of their own for each backend.
    backends = [first] if quick else backends
    if suite == "peaks":
        return _peaks(backends, quick)
    if suite == "memory":
        runs = ["micro-batch", "accumulated", "large batch"]
        cases = [{"run": run, "steps": 32} for run in runs]
        return [Job(b, suite, case, True, False) for b in backends for case in cases]
    if suite == "interfaces":
        names = ["Small"] if quick else ["Small", "Large"]
        return [Job(b, suite, {"network": name}) for name in names for b in backends]
    if suite == "slicing":
        return [
            Job(backend, suite, {"what": what, "has_penalty": has})
            for backend in backends
            for has in ([True] if quick else [False, True])
            for what in ["time", "compiling"]
        ]
    if suite == "losses":
        peaks = ["mean", "cached"]
        return [
            Job(backend, suite, {"what": what}, what in peaks)
            for backend in backends
            for what in ["convolution", "transformer", *peaks]
        ]
    if suite == "totals":
        return [
            Job(b, suite, {"case": case, "what": what}, what in PEAKS, what == "time")
            for what in ["time", *PEAKS]
            for b in backends
            for case in ("Dice", "Hand-masked")
        ]
    if suite == "head":
        return [
            Job(b, suite, {"case": case, "what": what}, what in PEAKS, what == "time")
            for what in ["time", *PEAKS[:2]]
            for case in HEAD_CASES
            for b in backends
        ]
    if suite == "remat":
        return _remat(backends, quick)
    if suite.startswith("levels"):
        return _levels(suite, backends)[: 1 if quick else None]
    if suite == "sweeps":
        depths = [2] if quick else [4, 16]
        return [Job(first, suite, {"layers": depth}) for depth in depths]
    chosen = backends if suite in ("soak", "padding", "monitor") else [first]
    return [Job(backend, suite, {}, suite == "soak") for backend in chosen]


def _setups(backends: list[str]) -> list[tuple[str, str]]:
    with_onednn = [("tensorflow", "oneDNN")] * ("tensorflow" in backends)
    return with_onednn + [(backend, "default") for backend in backends]


def _models(backends: list[str], quick: bool) -> list[Job]:
    return [
        Job(backend, "models", {"model": model, "setup": setup})
        for model in (["GAN"] if quick else MODELS)
        for backend, setup in _setups(backends)[: 1 if quick else None]
    ]


def _peaks(backends: list[str], quick: bool) -> list[Job]:
    runs = dict.fromkeys(MODELS, PEAKS) | dict.fromkeys(TASKS, PEAKS[:2])
    return [
        Job(b, "peaks", {"model": model, "run": run}, True, is_timed=False)
        for model in list(runs)[: 1 if quick else None]
        for b in backends
        for run in runs[model]
    ]


def _remat(backends: list[str], quick: bool) -> list[Job]:
    models, runs = (
        ["Bag"] if quick else REMAT_MODELS,
        ["remat", "built-in"],
    )
    usual = [(backend, "default") for backend in backends]
    setups = usual if quick else _setups(backends)
    cases = [
        *itertools.product(setups, models, ["time"], [""]),
        *itertools.product(setups, models, ["peak"], runs),
        *itertools.product(usual, ["8 blocks", "80 blocks"], ["peak"], runs[:1]),
        *itertools.product(usual, ["Context"], ["largest"], runs),
        *itertools.product(usual[-1:], ["Bag"], ["largest"], runs),
    ]
    return [
        Job(
            backend,
            "remat",
            {"setup": setup, "case": case, "what": what, "run": run},
            counts_memory=what != "time",
            is_timed=what == "time",
        )
        for (backend, setup), case, what, run in cases
    ]


def _speed(backends: list[str], quick: bool) -> list[Job]:
    setups = _setups(backends) + [("tensorflow", "xla")] * ("tensorflow" in backends)
    names = ["tiny"] if quick else ["embedding", "dense", "tiny"]
    cases = [(backend, setup, name) for name in names for backend, setup in setups]
    if "jax" in backends and not quick:
        cases += [("jax", setup, "convolution") for setup in ("default", "no YNNPACK")]
    return [Job(b, "speed", {"workload": name, "setup": s}) for b, s, name in cases]


def _levels(suite: str, backends: list[str]) -> list[Job]:
    first, runs = backends[0], ["large batch", "plain", "memory", "auto"]
    if suite == "levels_memory":
        case: dict[str, Any] = {"what": "peak", "network": "16 layers, 96 pixels"}
        return [
            Job(backend, "levels", {**case, "runs": [run]}, True, is_timed=False)
            for backend in backends
            for run in runs[::-1]
        ]
    if suite == "levels_exactness":
        dtypes = {"float64": ["auto"], "float32": ["auto", "reversed", "plain"]}
        return [
            Job(first, "levels", {"what": dtype, "network": name, "runs": compared})
            for name in ("ResNet-50", "MobileNetV2", "3D U-Net")
            for dtype, compared in dtypes.items()
        ]
    case = {"what": "time", "runs": ["floor", "auto", "memory"]}
    names = ["ResNet-50", "ResNet-50, subclassed", "50 layers"]
    cases = [(b, name, 1) for name in names for b in backends]
    cases += [(first, "4 layers", 1), (first, "16 layers", 1), (first, "16 layers", 10)]
    return [Job(b, "levels", {**case, "network": x, "times": n}) for b, x, n in cases]

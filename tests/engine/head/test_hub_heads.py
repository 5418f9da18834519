"""The heads of keras-hub's tasks, with their default loss and accuracy."""

import keras
import pytest

from tests.shared import heads
from tests.shared.heads import WORDS, xent

models = pytest.importorskip("keras_hub", exc_type=ImportError).models
pytestmark = pytest.mark.slow

X, Y, WEIGHT = heads.texts(12)
CAUSAL = {"token_ids": X, "padding_mask": X > 0}
BOTH = {f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in CAUSAL.items()}
MASKED = CAUSAL | {"segment_ids": 0 * X, "mask_positions": X[:, :3] % heads.LENGTH}


def gemma():
    backbone = models.GemmaBackbone(WORDS, 1, 2, 1, 8, 12, 4, final_logit_soft_cap=2.0)
    return models.GemmaCausalLM(backbone, None)


def bert():
    return models.BertMaskedLM(models.BertBackbone(WORDS, 1, 2, 8, 12, 0.0, 8), None)


def bart():
    return models.BartSeq2SeqLM(models.BartBackbone(WORDS, 1, 2, 8, 12, 0.0, 8), None)


def mixtral():
    """Its experts' balancing loss is a function of totals."""
    backbone = models.MixtralBackbone(WORDS, 1, 2, 8, 12, 1, num_experts=2, top_k=1)
    return models.MixtralCausalLM(backbone, None)


@pytest.mark.parametrize(
    ("build", "data", "route"),
    [
        (gemma, (CAUSAL, Y, WEIGHT), "sum"),
        (bert, (MASKED, Y[:, :3], WEIGHT[:, :3]), "sum"),
        (bart, (BOTH, Y, WEIGHT), "sum"),
        (mixtral, (CAUSAL, Y, WEIGHT), "totals"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_tasks(chunks, build, data, route):
    def compiling():
        return {"weighted_metrics": [keras.metrics.SparseCategoricalAccuracy()]}

    options = {"compiling": compiling, "route": route, "rows": 4 * heads.LENGTH}
    heads.compare(chunks, build, data, xent(), batch_size=2, limit=1e-4, **options)

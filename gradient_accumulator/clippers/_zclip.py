"""ZClip (Kumar et al. 2025)."""

from collections.abc import Sequence

from keras import ops

from gradient_accumulator._checks import check_integer, check_number
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.clippers._contract import Clipper, register_clipper
from gradient_accumulator.clippers._norms import global_norm, limited


@register_clipper("zclip")
class ZClip(Clipper):
    """Clips a global norm that is an outlier among the recent ones."""

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        eps: float = 1e-6,
    ) -> None:
        self.alpha = check_number("alpha", alpha, most=1)
        self.z_threshold = check_number("z_threshold", z_threshold, positive=True)
        # One norm has no variance, and then no later norm could ever raise the mean.
        self.warmup_steps = check_integer("warmup_steps", warmup_steps, 2, 2**20)
        self.eps = check_number("eps", eps, positive=True)

    def build(self, variables: Sequence[Variable]) -> None:
        self.mean = self.add_variable(name="mean")
        self.variance = self.add_variable(name="variance")
        self.recorded = self.add_variable(name="recorded")

    def clip(self, gradients: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        size = global_norm(gradients)
        norm, mean = ops.cast(size, "float32"), self.mean.value
        is_warm = self.recorded.value >= self.warmup_steps
        deviation = ops.sqrt(self.variance.value)
        score = (norm - mean) / (deviation + self.eps)
        # The further out a spike lies, the nearer to the mean it is brought.
        lowered = mean + deviation * self.z_threshold**2 / score
        is_spike = ops.logical_and(is_warm, score > self.z_threshold)
        limit = ops.where(is_spike, lowered, norm)
        self._record(limit, is_warm, ops.isfinite(norm))
        # A norm in float64 may lie above its own rounding, and must still not be cut.
        limit = ops.where(is_spike, ops.cast(limit, size.dtype), size)
        return [limited(gradient, size, limit) for gradient in gradients]

    def _record(self, norm: Tensor, is_warm: Tensor, is_finite: Tensor) -> None:
        mean, variance = self.mean.value, self.variance.value
        count = ops.minimum(self.recorded.value + 1, self.warmup_steps)
        rate = ops.where(is_warm, 1 - self.alpha, 1 / count)
        new_mean = mean + rate * (norm - mean)
        # During the warm-up, this is Welford's update of the plain variance.
        square = (norm - new_mean) * (norm - ops.where(is_warm, new_mean, mean))
        state = new_mean, variance + rate * (square - variance), count
        for variable, new in zip(self.variables, state, strict=True):
            variable.assign(ops.where(is_finite, new, variable.value))

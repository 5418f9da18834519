"""Models and layers that several files of tests use."""

import keras
from keras import layers, losses, ops

from tests.shared.oracle import (
    BACKEND,
    mlp,
    normal,
    regression,
    tagger,
)
from tests.shared.own_losses import Net, mean_square, rmse
from tests.shared.trainers import (
    Narrow,
    Trainer,
    net,
    spread,
)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        seeded = keras.initializers.GlorotUniform
        self.hidden = layers.Dense(4, "tanh", kernel_initializer=seeded(1))
        self.head = layers.Dense(2, kernel_initializer=seeded(2))

    def call(self, x):
        return self.head(self.hidden(x))

    def generate(self, x):
        return self.predict(x, verbose=0).argmax(-1)


def functional():
    inputs = keras.Input((5,))
    return keras.Model(inputs, mlp()(inputs))


def gradients_of(model, loss_of):
    """The loss and its gradients, on the backends that have a stateful step."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of()
        return loss, tape.gradient(loss, model.trainable_variables)
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    return loss.detach(), [
        variable.value.grad for variable in model.trainable_variables
    ]


class OwnStep(Subclassed):
    """Trains on `reduce(abs(error))`, whatever was compiled."""

    reduce = staticmethod(ops.mean)

    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean(name="tracker")
        self(normal(1, 5))

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return self.stateless_step(*arguments)
        x, y = arguments[0][:2]
        loss, gradients = gradients_of(self, lambda: self.reduce(ops.abs(self(x) - y)))
        self.update(gradients)
        self.tracker.update_state(loss)
        return {"running": self.tracker.result(), "latest": loss}

    def update(self, gradients):
        self.optimizer.apply_gradients(
            zip(gradients, self.trainable_variables, strict=True)
        )

    def stateless_step(self, state, data):
        import jax

        weights, others, slots, metrics = state

        def loss_of(weights):
            return self.reduce(
                ops.abs(self.stateless_call(weights, others, data[0])[0] - data[1])
            )

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        weights, slots = self.stateless_update(slots, gradients, weights)
        with keras.StatelessScope(
            list(zip(self.metrics_variables, metrics, strict=True))
        ) as scope:
            self.tracker.update_state(loss)
            logs = {"running": self.tracker.result(), "latest": loss}
        metrics = [scope.get_current_value(v) for v in self.metrics_variables]
        return logs, (weights, others, slots, metrics)

    def stateless_update(self, slots, gradients, weights):
        return self.optimizer.stateless_apply(slots, gradients, weights)


class Extending(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)

    def test_step(self, *arguments):
        return super().test_step(*arguments)


class ByHand(OwnStep):
    def update(self, gradients):
        self.head.bias.assign_sub(gradients[-1])

    def stateless_update(self, slots, gradients, weights):
        return [w - g for w, g in zip(weights, gradients, strict=True)], slots


class AlsoByHand(ByHand):
    def update(self, gradients):
        OwnStep.update(self, gradients)
        super().update(gradients)

    def stateless_update(self, slots, gradients, weights):
        weights, slots = OwnStep.stateless_update(self, slots, gradients, weights)
        return super().stateless_update(slots, gradients, weights)


class OtherOptimizer(OwnStep):
    def __init__(self):
        super().__init__()
        self.other = keras.optimizers.SGD(name="other")
        self.other.build(self.trainable_variables)

    def update(self, gradients):
        self.other.apply(gradients)

    def stateless_update(self, slots, gradients, weights):
        return self.other.stateless_apply(self.other.variables, gradients, weights)[
            0
        ], slots


SPARSE = "sparse_categorical_crossentropy"


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.supports_masking = True

    def call(self, x):
        self.add_loss(0.05 * self.reduce(ops.square(x)))
        return x


def two_heads():
    inputs = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(7, 4, mask_zero=True, embeddings_regularizer="l2")(inputs)
    hidden = Penalty(ops.mean)(layers.Dense(4, activity_regularizer="l2")(hidden))
    tags = layers.Dense(3, "softmax", name="tags")(hidden)
    score = layers.Dense(2, name="score")(ops.mean(hidden, 1))
    return keras.Model(inputs, {"tags": tags, "score": score})


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = tagger(mask_zero=False)
        self.tracker = keras.metrics.Mean(name="tracked")
        self.build(None)

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        masked = losses.SparseCategoricalCrossentropy(ignore_class=0)(y, y_pred)
        loss = 2 * masked + ops.mean(ops.square(y_pred))
        self.tracker.update_state(loss)
        return loss

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {**logs, "confidence": ops.mean(ops.max(y_pred, -1))}


class Drifting(layers.Layer):
    def build(self, shape):
        self.level = self.add_weight((), "zeros", trainable=False, name="level")

    def call(self, x):
        self.level.assign(0.5 * self.level + 0.5 * ops.mean(ops.abs(x)))
        return x


def labelled(samples=22):
    x, y = regression(samples)
    return x, (y > 0.5).astype("float32")


def segmenter(*middle):
    return mlp(*middle, activation="sigmoid")


def contrastive(y, y_pred, temperature=0.5):
    left, right = ops.split(y_pred, 2, axis=-1)
    logits = left @ ops.transpose(right) / temperature
    return -ops.mean(ops.diagonal(ops.log_softmax(logits)))


def towers():
    inputs = keras.Input((5,)), keras.Input((2,))
    return keras.Model(inputs, layers.concatenate([layers.Dense(3)(x) for x in inputs]))


class Counter(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.seen.assign_add(ops.cast(ops.shape(x)[0], "float32"))
        return x


class Greedy(layers.Layer):
    """Asks for a petabyte when it is given more than `room` samples."""

    def __init__(self, room):
        super().__init__()
        self.room = room

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        size = ops.shape(x)[0]
        if BACKEND == "tensorflow":
            import tensorflow as tf

            count = tf.where(size > self.room, tf.constant(2**48, "int64"), 1)
            ones = ops.nan_to_num(tf.stop_gradient(x[..., :1])) * 0 + 1
            many = tf.tile(ones, tf.stack([1] * (x.shape.rank - 1) + [count]))
            return x * tf.reduce_max(many, -1, keepdims=True)
        if size <= self.room:
            return x
        if BACKEND == "torch":
            return x * x.new_ones(2**48).max()
        import jax

        # Terabytes on a GPU, whose compiler refuses more before it allocates.
        side = 2**24 if jax.default_backend() == "cpu" else 2**20
        # Sorted, so that the compiler must keep it all in memory at once.
        seeds = ops.stop_gradient(ops.reshape(x, (size, -1))[:, :1])
        rows = ops.arange(side, dtype="float32") * seeds
        factors = ops.sort(rows[:, :, None] + rows[:, None, :], axis=1)[:, 5, 7]
        return x * ops.reshape(factors, (size,) + (1,) * (x.ndim - 1))


def around(make):
    return lambda: net(5, 2, make())


def applying(function):
    return around(lambda: layers.Lambda(function, (4,)))


class Gated(layers.Layer):
    """Mixes nothing until its gate has trained."""

    def build(self, shape):
        self.gate = self.add_weight((), "zeros")

    def call(self, x):
        return x + self.gate * ops.mean(x, 0)


class RandomPartner(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        if not training:
            return x
        order = ops.argsort(keras.random.uniform(ops.shape(x)[:1], seed=self.seed))
        return x + ops.take(x, order, 0) / 2


class Balanced(layers.Layer):
    """A mixture of experts, whose loss is a product of two means over the batch."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = Narrow(2, "softmax"), [Narrow(4), Narrow(4)]

    def call(self, x):
        shares = self.router(x)
        chosen = ops.one_hot(ops.argmax(shares, 1), 2)
        self.add_loss(ops.sum(ops.mean(chosen, 0) * ops.mean(shares, 0)))
        return sum(shares[:, i, None] * f(x) for i, f in enumerate(self.experts))


def sparse_on_average(x):
    return ops.sum(ops.square(ops.mean(x, 0) - 0.5))


def bare_operations():
    inputs = keras.Input((5,))
    hidden = Narrow(4, "tanh")(Narrow(4)(inputs))
    skip = Narrow(4)(hidden - ops.mean(hidden, 0, keepdims=True))
    return keras.Model(inputs, Narrow(2)(skip + hidden))


MIXING = {
    "balancing loss": around(Balanced),
    "zero gate": around(Gated),
    "random partner": around(RandomPartner),
    "running sum": applying(lambda x: ops.cumsum(x, 0) / 4),
    "batch size": applying(lambda x: x * 8 / ops.cast(ops.shape(x)[0], x.dtype)),
    "softmax over samples": around(lambda: layers.Softmax(axis=0)),
    "bare operations": bare_operations,
    "maximum": around(lambda: Penalty(ops.max)),
    "activity": around(lambda: Narrow(4, activity_regularizer=sparse_on_average)),
    "moving state": around(Drifting),
    "counter": around(Counter),
}


class Rows(layers.Layer):
    """Notes how many samples it gets at each call, when the model runs eagerly."""

    def __init__(self, seen):
        super().__init__()
        self.note = seen.append

    def call(self, x):
        self.note(x.shape[0])
        return x


class Distiller(Net):
    def prepare(self):
        self.seen = []
        self.teacher = mlp(Rows(self.seen))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return rmse(self.teacher(x), y_pred) + rmse(y, self(-x))


class Tracking(Net):
    """Its only metric is its own tracker, and it moves a running centre."""

    def prepare(self):
        self.tracker = keras.metrics.Mean(name="error")
        self.centre = self.add_weight((2,), "zeros", trainable=False, name="centre")

    @property
    def metrics(self):
        return [self.tracker]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        self.tracker.update_state(rmse(y, y_pred))
        loss = mean_square(y, y_pred - self.centre)
        self.centre.assign(0.5 * self.centre + 0.5 * ops.mean(y_pred, 0))
        return loss


class Tested(Trainer):
    __test__ = False

    def test_step(self, *arguments):
        return self.run(lambda self, data: spread(self.net(data[0][0])), *arguments)

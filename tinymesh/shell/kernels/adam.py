"""The AdamW update, fused with the sum of the gradient shards."""

from tinygrad.uop.ops import Ops

from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.compiler.kernel_values import Accumulator, Value

BETAS = (0.9, 0.99)
EPSILON = 1e-8
FLUSH_OFFSET = 1e-20
SCHEDULE_WIDTH = 4


def flush_to_zero(moment: Value) -> Value:
    """Round a very small `moment` to zero before it becomes subnormal, which is slow on many processors."""
    return (moment + FLUSH_OFFSET) - FLUSH_OFFSET


def emit_adam_step(builder: KernelBuilder) -> None:
    """Update `weights` with row `step` of `schedule`. Weight decay applies where `trainable_mask` is 1.

    A row of `schedule` is `(learning rate, bias corrections of the two moments, weight decay * learning rate)`.
    """
    weights, first_moments, second_moments, trainable_mask, gradients, schedule = (
        builder.declare_array() for _ in range(6)
    )
    weight_count, shard_count, step = builder.declare_integers(3)
    learning_rate, first_correction, second_correction, decay = (
        schedule.load(step * SCHEDULE_WIDTH + column) for column in range(SCHEDULE_WIDTH)
    )
    width = builder.vector_width
    with builder.emit_blocked_loop(weight_count // width) as vector_index:
        offset = vector_index * width
        accumulator = Accumulator(builder.broadcast_scalar(0.0, width))
        with builder.emit_loop(shard_count) as shard:
            accumulator.add_value(gradients.load(weight_count * shard + offset, width))
        gradient = accumulator.get_value()
        first_moment = flush_to_zero(first_moments.load(offset, width) * BETAS[0] + gradient * (1 - BETAS[0]))
        second_moment = flush_to_zero(
            second_moments.load(offset, width) * BETAS[1] + gradient * gradient * (1 - BETAS[1])
        )
        first_moments.store(offset, first_moment)
        second_moments.store(offset, second_moment)
        update = first_moment * first_correction / ((second_moment * second_correction).map_lanes(Ops.SQRT) + EPSILON)
        decayed_weights = weights.load(offset, width) * (1.0 - trainable_mask.load(offset, width) * decay)
        weights.store(offset, decayed_weights - update * learning_rate)

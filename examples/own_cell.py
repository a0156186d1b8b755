"""Compare a custom recurrent cell with the GRU, on a small file of simulated departures.

python examples/own_cell.py
"""

from pathlib import Path

from tinygrad import Tensor, nn

import tinymesh


class Leaky:
    """An exponential moving average with a learned smoothing factor for each state component."""

    def __init__(self, inputs: int, hidden: int):
        self.projection = nn.Linear(inputs, hidden)
        self.smoothing_logits = Tensor.uniform(hidden, low=-2, high=2)

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, given `x` of shape `[batch, inputs]` and `state` of shape `[batch, hidden]`."""
        return state.lerp(self.projection(x).tanh(), self.smoothing_logits.sigmoid())


events_path = Path(__file__).with_name("simulated_departures.csv")
log = tinymesh.read_events(events_path, time="time", node="stop", actor="trip", category="line")
task = tinymesh.next_gap(log)

# The cell is traced to fused kernels and trained end to end. It is compared with the GRU (actor/true),
# the baselines, and its controls on reversed and permuted edges. More seeds reduce the variance.
leaky = tinymesh.Arm("leaky", like="actor", cell=Leaky)
result = tinymesh.study(task, arms=["actor/true", leaky], seeds=[0], steps=300)

print("SIMULATED DATA: these figures say nothing of real accuracy.\n")
print(result)

"""The memory module of a Temporal Graph Network (Rossi et al., 2020) for node events, in plain PyTorch."""

import torch


class TgnMemory(torch.nn.Module):
    """A GRU memory for inference, with identity messages, a cosine time encoding and the last-message aggregator."""

    def __init__(self, node_count: int, value_size: int, hidden_size: int, time_size: int = 2) -> None:
        super().__init__()
        self.time_encoder = torch.nn.Linear(1, time_size)
        self.cell = torch.nn.GRUCell(hidden_size + value_size + time_size, hidden_size)
        self.states = torch.zeros(node_count, hidden_size)
        self.update_times = torch.zeros(node_count, dtype=torch.int64)

    def reset_states(self) -> None:
        """Clear the memory of every node."""
        self.states.zero_()
        self.update_times.zero_()

    def observe_batch(self, nodes: torch.Tensor, times: torch.Tensor, values: torch.Tensor) -> None:
        """Apply each node's last event in a batch that is sorted by time, and discard its earlier events."""
        rows = torch.arange(len(nodes))
        last_rows = torch.empty_like(self.update_times).scatter_reduce_(0, nodes, rows, "amax", include_self=False)
        # Every row takes its node's last event, so repeated nodes write equal states and shapes stay constant.
        rows = last_rows.index_select(0, nodes)
        times = times.index_select(0, rows)
        elapsed_times = times - self.update_times.index_select(0, nodes)
        states = self.states.index_select(0, nodes)
        next_states = self._update_states(states, values.index_select(0, rows), elapsed_times.float().unsqueeze(1))
        self.states.index_copy_(0, nodes, next_states)
        self.update_times.index_copy_(0, nodes, times)

    def observe_event(self, node: int, time: int, values: torch.Tensor) -> None:
        """Apply one event with `values` of shape `[1, value_size]`, using views instead of gathers."""
        state = self.states[node : node + 1]
        update_times = self.update_times.numpy()
        state.copy_(self._update_states(state, values, torch.full((1, 1), float(time - update_times[node]))))
        update_times[node] = time

    def _update_states(self, states: torch.Tensor, values: torch.Tensor, elapsed_times: torch.Tensor) -> torch.Tensor:
        return self.cell(torch.cat([states, values, self.time_encoder(elapsed_times).cos()], 1), states)

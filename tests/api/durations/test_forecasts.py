"""The survival curves of `Predictions`: their laws, their inputs, and their agreement across interfaces."""

from datetime import timedelta

import numpy as np
import pytest
from attrs import evolve
from tinygrad import Tensor

import tinymesh
from tests.api.durations.conftest import DAY, SMALL_MODEL, predict_open_tickets
from tinymesh.fold import InputError


class LogLogistic:
    parameter_count = 2

    def log_survival(self, parameters: Tensor, x: Tensor) -> Tensor:
        location, log_scale = parameters.chunk(2, dim=1)
        return -((x - location) / log_scale.exp()).softplus()


@pytest.fixture(scope="module")
def forecast(ticket_model, tickets):
    return predict_open_tickets(ticket_model, tickets, 2 * DAY)


def test_survival_falls_from_one_to_the_probability_of_no_event(forecast):
    curves = np.array([forecast.compute_survival(horizon) for horizon in (0, DAY, 5 * DAY, 50 * DAY, np.inf)])
    assert (curves[0] == 1).all()
    assert (np.diff(curves, axis=0) <= 0).all()
    np.testing.assert_allclose(curves[-1], 1 - forecast.event_probability)


@pytest.mark.parametrize("column", range(3))
def test_quantiles_invert_the_survival_curve(ticket_task, ticket_model, column):
    is_selected = (ticket_task.table()["node"] == "open") & (ticket_task.table()["split"] == "train")
    forecast = ticket_model.predict(ticket_task)
    event_share = (1 - forecast.compute_survival(forecast.quantiles[:, column])) / forecast.event_probability
    np.testing.assert_allclose(event_share[is_selected], forecast.levels[column], atol=0.002)


@pytest.mark.parametrize("horizon", [timedelta(days=3), np.timedelta64(72, "h"), np.full(300, 3.0 * DAY)])
def test_horizon_accepts_time_spans_and_arrays(forecast, horizon):
    np.testing.assert_array_equal(forecast.compute_survival(horizon), forecast.compute_survival(3 * DAY))


@pytest.mark.parametrize("horizon", [-1, np.nan, "3 days", [1, 2], None])
def test_invalid_horizon_is_rejected(forecast, horizon):
    with pytest.raises(InputError, match="horizon must be a non-negative number"):
        forecast.compute_survival(horizon)


def test_unknown_actor_has_no_survival(ticket_model, tickets):
    forecast = ticket_model.predict(tickets, {"actor": [10**6], "cutoff": [tickets.time.max()]})
    assert np.isnan([forecast.event_probability[0], forecast.compute_survival(DAY)[0]]).all()


def test_saved_stream_agrees_with_batch(ticket_model, tickets, tmp_path):
    ticket_model.stream(tickets).save(tmp_path / "stream.safetensors")
    actor = tickets[tickets.node == "open"].nlargest(1, "time").actor.item()
    cutoff = int(tickets.time.max()) + DAY
    streamed = tinymesh.resume(tmp_path / "stream.safetensors").predict(actor=actor, cutoff=cutoff)
    batch = ticket_model.predict(tickets, {"actor": [actor], "cutoff": [cutoff]})
    np.testing.assert_allclose(streamed.quantiles, batch.quantiles, rtol=1e-3)
    np.testing.assert_allclose(streamed.compute_survival(3 * DAY), batch.compute_survival(3 * DAY), atol=1e-4)


def test_plot_draws_the_survival_of_each_row(forecast):
    (line,) = forecast.plot_survival([7], horizon=timedelta(days=10)).lines
    assert line.get_xdata()[-1] == 10
    assert line.get_ydata()[-1] == pytest.approx(forecast.compute_survival(10 * DAY)[7])


def test_custom_distribution_is_trained_and_saved(ticket_task, tickets, tmp_path):
    tinymesh.fit(ticket_task, distribution=LogLogistic(), **SMALL_MODEL).save(tmp_path / "model.safetensors")
    forecast = predict_open_tickets(tinymesh.load(tmp_path / "model.safetensors"), tickets)
    assert np.median(forecast.prediction) / DAY == pytest.approx(5, rel=0.12)
    assert forecast.compute_survival(5 * DAY).mean() == pytest.approx(0.65, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"distribution": LogLogistic}, "distribution must be an object"),
        ({"distribution": LogLogistic(), "loss": tinymesh.nn.huber}, "distribution= requires a duration"),
        ({"selection_metric": "log_loss"}, "selection_metric must be one of mae, rmse, censored_mae, loss"),
    ],
)
def test_invalid_fit_arguments_are_rejected(ticket_task, arguments, message):
    with pytest.raises(InputError, match=message):
        tinymesh.fit(ticket_task, **arguments)


def test_quantiles_are_bounded_if_the_head_extrapolates(ticket_model, ticket_task, tickets):
    weights = ticket_model.weights
    weights["head.out.bias"][4:8] += 50  # The locations of the four components.
    forecast = predict_open_tickets(tinymesh.Forecaster(evolve(ticket_model.model, weights=weights)), tickets)
    longest_duration = ticket_task.boundaries[0] - tickets.time.min()
    np.testing.assert_allclose(forecast.quantiles / longest_duration, [[1, 1, 10]] * len(forecast), rtol=0.02)

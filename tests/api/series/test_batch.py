"""Studies, backtests and batch forecasts of a series with a horizon of several steps."""

import duckdb
import pytest

import tinymesh
from tests.api.series.helpers import FAST_SETTINGS, FRAME, HORIZON, assert_stream_equals_batch
from tinymesh import InputError
from tinymesh.fold.evaluation.splits import TEST, TRAIN, VALIDATION


def test_study_scores_each_step_ahead(task, tmp_path):
    study = tinymesh.study(task, arms="memory/true", seeds=[0], out=tmp_path, **FAST_SETTINGS)
    (seed_result,) = study.outcome.validation.entries["memory/true"]
    scores_by_step = seed_result.scores.slices["steps ahead"]
    assert list(scores_by_step) == [str(ahead) for ahead in range(1, HORIZON + 1)]
    assert scores_by_step["1"].mae < scores_by_step["8"].mae
    rows = duckdb.read_parquet(str(tmp_path / "predictions.parquet")).filter("arm = 'memory/true'").df()
    mae_by_step = (rows.prediction - rows.target).abs().groupby(rows.ahead).mean()
    assert mae_by_step.tolist() == pytest.approx([scores.mae for scores in scores_by_step.values()])


def test_backtest_preserves_horizon(task):
    for result in tinymesh.backtest(task, 2, seeds=[0], **FAST_SETTINGS).folds.outcomes:
        queries = result.task.queries
        split = result.task.split
        assert set(queries.ahead[split == TEST]) == set(range(1, HORIZON + 1))
        assert result.task.label_time[split == TRAIN].max() < queries.cutoff[split == VALIDATION].min()


def test_all_data_preserves_horizon(task, model):
    refitted = tinymesh.fit(task, all_data=True, **FAST_SETTINGS)
    assert refitted.learned.targets == task.facts["population"]["targets"] > model.learned.targets
    assert_stream_equals_batch(refitted.stream(FRAME), refitted, FRAME)


def test_task_with_longer_horizon_is_rejected(model):
    with pytest.raises(InputError, match="task has horizon=9"):
        model.predict(tinymesh.from_series(FRAME, horizon=9, day=6, period=18))


@pytest.fixture(scope="module")
def undated_frame():
    return FRAME[["c", "b"]][:60].reset_index(drop=True)


@pytest.fixture(scope="module")
def undated_model(undated_frame):
    return tinymesh.fit(tinymesh.from_series(undated_frame, day=2, period=4), steps=5)


def test_columns_are_matched_by_name(undated_model, undated_frame):
    expected = undated_model.predict(undated_frame.to_numpy()).prediction
    assert undated_model.predict(undated_frame[["b", "c"]]).prediction.tolist() == expected.tolist()


def test_missing_column_is_rejected(undated_model, undated_frame):
    with pytest.raises(InputError, match="no column 'b'"):
        undated_model.predict(undated_frame[["c"]])


def test_repr_shows_times_as_steps(model):
    assert repr(model).endswith("targets between step 1 and step 209)")


def test_repr_omits_arrays(model):
    assert len(repr(model)) < 200
    assert len(repr(model.model)) < 600

import pytest

import tinymesh
from tests.api.series.helpers import FAST_SETTINGS, FRAME, create_task


@pytest.fixture(scope="session")
def task():
    return create_task(FRAME)


@pytest.fixture(scope="session")
def model(task):
    model = tinymesh.fit(task, **FAST_SETTINGS)
    assert model.best_step > 0
    return model

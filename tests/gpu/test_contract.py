"""The CPU's own tests of tables, with every table on the GPU."""

# ruff: noqa: F401
import pytest

from tests.nn.test_contract import *  # noqa: F403
from tests.nn.test_refusals import (
    test_a_bad_lookup_changes_nothing,
    test_offsets_that_should_include_the_last,
)
from tests.optim.test_rules import test_ftrl_drives_weights_to_zero
from tests.tables.test_limits import (
    test_a_full_table_can_raise,
    test_a_key_whose_gradient_is_still_to_come_stays,
    test_clicks_count_towards_admission,
    test_statistics,
    test_ttl_on_the_datas_clock,
)
from tests.tables.test_new_rows import test_golden_rows_after_a_step
from tests.tables.test_time_to_live import (
    test_a_key_is_as_old_as_its_own_latest_row,
    test_a_waiting_key_keeps_its_latest_time,
)

pytestmark = [
    pytest.mark.usefixtures("tables_on_the_gpu"),
    pytest.mark.filterwarnings("ignore:one step touches more rows"),
]


@pytest.fixture(params=["gpu", "host"])
def place(request):
    return {} if request.param == "gpu" else {"gpu_budget": 1}


@pytest.fixture
def steps(device):
    return range if device.type == "cuda" else lambda count: range(-(-count // 4))

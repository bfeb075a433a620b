from tests.nn.on_ranks import tied_and_clipped
from tests.processes import in_a_group, on_ranks


def test_a_converted_model_on_two_ranks(tmp_path):
    on_ranks(2, in_a_group, tied_and_clipped, tmp_path).succeeded()

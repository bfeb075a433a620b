import pytest
import torch

from embedloom.kernels.cpu import memory

SIZE = 1 << 17


@pytest.mark.parametrize("keep", [lambda array: array[5:], lambda a: torch.from_numpy(a[5:])[1:]])
def test_a_block_is_used_again_only_once_its_last_view_is_gone(keep):
    array = memory.empty_array(SIZE, dtype=memory.INT64)
    address, view = array.ctypes.data, keep(array)
    del array
    other = memory.empty_array(SIZE, dtype=memory.INT64)
    assert other.ctypes.data != address
    del view
    assert memory.empty_array(SIZE, dtype=memory.INT64).ctypes.data == address

import numpy as np
import pytest

from streamols.compiler.grids import aligned_zeros, data_address

BLOCK = np.arange(60.0).reshape(10, 6)


@pytest.mark.parametrize(
    "array",
    [
        BLOCK,
        BLOCK[::-2, 3],
        BLOCK.T[1:].view(np.recarray),
        BLOCK.astype(np.int8)[3:],
        np.broadcast_to(1.0, 5),
        np.frombuffer(bytes(17), np.float32, offset=1),
    ],
)
def test_an_address_is_numpys_own(array):
    assert data_address(array) == array.ctypes.data


def test_zeros_start_on_a_cache_line():
    arrays = [aligned_zeros(length, 3) for length in range(1, 40)]
    assert {array.ctypes.data % 64 for array in arrays} == {0}

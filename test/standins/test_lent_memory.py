"""The table of the host's memory that kernels can reach."""

import numpy as np

from tilewright.standins.memory import Memory
from tilewright.standins.naming import Argument


class Storage:
    def __init__(self, array):
        self.array = array

    def data_ptr(self):
        return self.array.ctypes.data

    def nbytes(self):
        return self.array.nbytes


def reach(memory, address):
    with memory.launch():
        found = memory.find(address)
    return found and (found.address, found.end)


def test_storages_that_overlap_are_one_allocation_while_they_live():
    memory, array = Memory(), np.zeros(100, np.uint8)
    base, storages = array.ctypes.data, [Storage(array[at : at + 40]) for at in (0, 60, 30)]
    for storage in storages:
        memory.lend(storage, "part")
    assert reach(memory, base + 99) == (base, base + 100)
    del storage, storages[2]
    memory.lend(storages[0], "part")
    assert reach(memory, base) == (base, base + 40) and reach(memory, base + 50) is None


def test_a_storage_that_moves_leaves_its_old_address():
    memory, storage = Memory(), Storage(old := np.zeros(8, np.uint8))
    memory.lend(storage, "moving")
    storage.array = np.zeros(16, np.uint8)
    assert reach(memory, old.ctypes.data) is None


def test_an_undone_launch_leaves_memory_unwritten():
    memory, storage = Memory(), Storage(np.zeros(3, np.float32))
    memory.lend(storage, "new", blank_item_bytes=4)
    storage.array[1] = 0
    with memory.launch(undo=True):
        loan = memory.find(storage.data_ptr())
        storage.array[:], loan.fresh.written[:] = 5, True
    assert storage.array[1] == 0 and loan.fresh.written[::4].tolist() == [False, True, False]


def test_elements_are_named_by_the_view():
    columns = Argument("x", 1000, (2, 3), (4, 16), 4)
    names = [columns.element(at) for at in (996, 1000, 1023, 1008, 1040)]
    assert names == [None, "x[0, 0]", "x[1, 1]", None, None]

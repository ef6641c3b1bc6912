"""DLPack producers of every age, and those that export copies."""

import numpy as np
import pytest

import tilewright as tw


class Producer:
    """Knows only the keywords given, and exports as `export` says."""

    def __init__(self, array, keywords, export=np.ndarray.__dlpack__):
        self.array, self.keywords, self.export = array, keywords, export

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        if unknown := options.keys() - self.keywords:
            raise TypeError(f"unexpected keyword argument {min(unknown)}")
        return self.export(self.array, **options)


ALL = ("stream", "max_version", "copy")


def copies_if_allowed(array, copy=None, **options):
    return array.__dlpack__(copy=copy is not False, **options)


def must_copy(array, copy=None, **options):
    if copy is False:
        raise BufferError("it has to copy")
    return array.__dlpack__(copy=True, **options)


def admits_a_copy(array, copy=None, **options):
    return array.__dlpack__(copy=True, **options)


def hides_a_copy(array, **options):
    return array.copy().__dlpack__(**options)


@pytest.mark.parametrize(
    "manner", [((),), (ALL[:1],), (ALL[:2],), (ALL,), (ALL, copies_if_allowed)]
)
def test_writes_reach_a_producer_of_any_age(launch, axpy, ints, manner):
    x, out = ints(8), ints(8)
    launch(axpy, 2.0, *(Producer(each, *manner) for each in (x, x, out)))
    assert out.tolist() == (3 * x).tolist()


@pytest.mark.parametrize(
    "manner", [(ALL, must_copy), (ALL, admits_a_copy), (ALL, hides_a_copy), ((), hides_a_copy)]
)
def test_a_copy_is_read_but_never_written(launch, axpy, ints, manner):
    x, out = ints(8), ints(8)
    launch(axpy, 2.0, Producer(x, *manner), x, out)
    assert out.tolist() == (3 * x).tolist()
    with pytest.raises(tw.LaunchError, match="`out`: it is exported only as a copy"):
        tw.compile(axpy)(2.0, x, x, Producer(out, *manner))


def test_a_capsule_that_was_consumed(axpy, ints):
    capsule = (x := ints(8)).__dlpack__()
    np.from_dlpack(spent := Producer(x, (*ALL, "dl_device"), lambda array, **options: capsule))
    with pytest.raises(tw.LaunchError, match="`y`: it exports a capsule that was already used"):
        tw.compile(axpy)(2.0, x, spent, x)


@pytest.mark.gpu
def test_a_producer_that_knows_no_stream_is_waited_for(axpy):
    torch = pytest.importorskip("torch")
    x, out = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    arrays = [Producer(each, (), torch.utils.dlpack.to_dlpack) for each in (x, x, out)]
    (kernel := tw.compile(axpy))(2.0, *arrays)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    kernel(2.0, *arrays)
    assert out.tolist() == [3] * 8

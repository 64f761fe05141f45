import pyseccomp
import pytest

from kernel_pool.inside.branching import calls


@pytest.mark.parametrize(("place", "architecture"), [(0, "X86_64"), (1, "AARCH64")])
def test_the_numbers_of_system_calls_are_libseccomp_s(place, architecture):
    token = getattr(pyseccomp.Arch, architecture)
    assert [*calls.ARCHITECTURES.values()][place] == token
    for name, numbers in calls.CALLS.items():
        theirs = pyseccomp.resolve_syscall(token, name)
        if theirs == -1:  # newer than the library, and then it is the same everywhere
            assert numbers[0] == numbers[1] > 450
        else:
            assert numbers[place] == (theirs if theirs >= 0 else None), name

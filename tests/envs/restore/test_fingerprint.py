"""What differs between any two processes is no reason to call a resume inexact."""

import ctypes
import itertools

import pytest
from harness import SMALL, train

from rltrain.state.checksums import checksum


@pytest.mark.parametrize(("counts", "reasons"), [(False, []), (True, ["Handles.files"])])
def test_temporary_names_raise_no_alarm_but_a_path_that_has_changed_does(counts, reasons):
    line = f"{SMALL['a2c']} env=unusual_envs:Handles env.kwargs.counts={counts} env.reseed_every=1 total_steps=48"
    train(f"{line} run_dir=r stop_at_step=32")
    assert [each["reason"].split()[0] for each in train(f"{line} run_dir=r")["inexact_resumes"]] == reasons


@pytest.mark.parametrize(("module", "is_compared"), [("gymnasium", False), (__name__, True)])
def test_only_a_librarys_proxy_of_something_in_c_is_left_out(module, is_compared):
    serials = itertools.count()

    class Body:
        __module__ = module

        def __init__(self):
            self.pointer, self.serial = ctypes.c_void_p(), next(serials)

    assert (checksum(Body(), []) != checksum(Body(), [])) == is_compared

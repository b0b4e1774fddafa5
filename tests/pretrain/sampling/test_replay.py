"""Replayed network calls. A traced graph stands in for CUDA's: it too keeps only addresses."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.sampling import forward, process
from tests import oracle
from tests.pretrain.sampling.test_samplers import sample

CASES = {
    "ancestral": ("masked", {"steps": 9}),
    "top-k": ("masked", {"sampler": "top-k", "top_k": 1, "temperature": 1.0}),
    "uniform": ("uniform", {"steps": 9}),
}


@pytest.fixture
def network():
    return oracle.random_network(vocab=9, mask_id=8, time_conditioning=True).requires_grad_(False)


@pytest.fixture
def recorder(monkeypatch):
    def install(record):
        monkeypatch.setattr(process, "is_worth_replaying", lambda *_: True)
        monkeypatch.setattr(forward, "record", record)

    return install


@pytest.mark.parametrize("name", CASES)
def test_one_recorded_call_gives_the_plain_samples_and_costs(network, recorder, name):
    noise, settings = CASES[name]
    plain = sample(network, noise, 3, length=8, given=1, **settings)
    recorder(lambda call, device: make_fx(lambda: call())())
    calls = []
    network.register_forward_pre_hook(lambda *_: calls.append(None))
    replayed = sample(network, noise, 3, length=8, given=1, **settings)
    np.testing.assert_array_equal(replayed.x, plain.x)
    np.testing.assert_array_equal(replayed.position_loops, plain.position_loops)
    assert len(calls) == 4 < plain.calls.max()


def stale(call, device):
    states = call()
    return lambda: states


def empty(call, device):
    """As a graph that was recorded on another device. Its states are within the tolerance."""
    states = call()
    return lambda: states.copy_(call() * 1.001) if states.isfinite().all() else states


def refused(call, device):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [stale, empty, refused])
def test_a_recording_that_fails_its_trial_is_not_used(network, recorder, caplog, record):
    plain = sample(network, "masked", 3, length=8, steps=9)
    recorder(record)
    np.testing.assert_array_equal(sample(network, "masked", 3, length=8, steps=9).x, plain.x)
    assert caplog.text.count("cannot be replayed") == 1


class RefusingToWait(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert torch.Tag.data_dependent_output not in operator.tags, operator
        assert operator not in (
            torch.ops.aten.nonzero.default,
            torch.ops.aten.masked_select.default,
        )
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("noise", ["masked", "uniform"])
def test_the_ancestral_samplers_never_read_from_the_device(network, monkeypatch, noise):
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    with RefusingToWait():
        done = sample(network, noise, 3, length=8, steps=9)
    assert (done.ids != 8).all()

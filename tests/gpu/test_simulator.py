"""The simulated device catches what it claims to."""

import copy
import threading

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.simulator import watch


@triton.jit
def _twice(values):
    return values * 2


@triton.jit
def _double_at(addresses, out, count, shift):
    lanes = tl.arange(0, 8)
    source = (tl.load(addresses) + shift).to(tl.pointer_type(tl.float32))
    tl.store(out + lanes, _twice(tl.load(source + lanes, mask=lanes < count)))


def double_at(address, device, count, shift=0):
    out = torch.empty(8, device=device)
    _double_at[(1,)](torch.tensor([address], device=device), out, count, shift)
    return out


@triton.jit
def _square(out, value: tl.int64):
    tl.store(out, value * value)


def test_a_small_argument_has_its_declared_width(device):
    out = torch.empty(1, dtype=torch.int64, device=device)
    _square[(1,)](out, 1 << 20)
    assert out.item() == 1 << 40


def test_training_gives_the_cpus_result(device):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, values: values * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    host = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
    moved = copy.deepcopy(host)
    weight = moved[0].weight
    assert moved.to(device)[0].weight is weight
    inputs = torch.randn(5, 4)
    for model, where in ((host, "cpu"), (moved, device)):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            Doubled.apply(model(inputs.to(where))).cpu().square().mean().backward()
            optimizer.step()
    assert weight.device == device
    torch.testing.assert_close(copy.deepcopy(moved).cpu().state_dict(), host.state_dict())
    with torch.autocast(device.type, torch.bfloat16):
        assert moved(inputs.to(device)).dtype == torch.bfloat16


def test_devices_do_not_mix(device):
    values, index = torch.arange(4.0, device=device), torch.tensor([3, 1])
    assert (values[index] * torch.tensor(2.0) % 4).tolist() == [2, 2]
    for mistake in (
        values.numpy,
        lambda: values + torch.ones(4),
        lambda: torch.cat([values, torch.ones(4)]),
        lambda: values.index_select(0, index),
        lambda: torch.ones(4)[index.to(device)],
        lambda: torch.rand(4, device=device, generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


def test_random_numbers_are_the_devices_own(device):
    module, host_state = torch.get_device_module(device), torch.get_rng_state()
    state = module.get_rng_state(device)
    first = torch.dropout(torch.ones(64, device=device), 0.5, True)
    module.set_rng_state(state, device)
    assert torch.equal(torch.dropout(torch.ones(64, device=device), 0.5, True), first)
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: (x * 2).cumsum(0).sort()[0][x], 0),
        (lambda x: x.repeat_interleave(x, output_size=6), 0),
        (lambda x: x.__setitem__(x > 1, 0), 0),
        (lambda x: x.copy_(torch.ones(4, dtype=x.dtype, pin_memory=True), non_blocking=True), 0),
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.__setitem__(x + 0, 0), 1),
        (lambda x: x.__setitem__(1, 0), 1),
        (lambda x: x.__setitem__(slice(2), 0), 0),
        (lambda x: x[x > 1], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x.unique(), 1),
        (lambda x: x.repeat_interleave(x), 1),
        (lambda x: torch.tensor([1], device=x.device), 1),
    ],
)
def test_waits_are_counted(simulated, work, waits):
    values = torch.arange(4, device=simulated)
    with watch() as traffic:
        work(values)
    assert traffic.waits == waits, traffic
    assert all(__file__ in stack for stack in traffic.stacks)


def test_a_copy_to_the_host_arrives_with_its_event(simulated):
    module = torch.get_device_module(simulated)
    with watch() as traffic:
        first = torch.ones(3, device=simulated).to("cpu", non_blocking=True)
        early, late = module.current_stream().record_event(), module.Event()
        second = torch.ones(3, device=simulated).to("cpu", non_blocking=True)
        late.record()
        assert first.isnan().all()
        late.synchronize()
        early.synchronize()
    assert first.tolist() == second.tolist() == [1, 1, 1]
    assert (traffic.waits, traffic.to_host, traffic.to_device) == (1, 24, 0)


def test_races_with_a_copy_to_the_device_are_errors(simulated):
    module = torch.get_device_module(simulated)
    side, pinned = module.Stream(), torch.ones(3).pin_memory()
    with module.stream(side):
        moved = pinned.to(simulated, non_blocking=True)
    with pytest.raises(RuntimeError, match="without a wait"):
        moved.sum()
    module.current_stream().wait_stream(side)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="pinned memory was changed"):
        moved.sum().item()


def test_kernels_follow_addresses_from_any_thread(device):
    values, results = torch.arange(8.0, device=device), []
    thread = threading.Thread(
        target=lambda: results.append(double_at(values.data_ptr(), device, 8))
    )
    thread.start()
    thread.join()
    assert torch.equal(results[0], values * 2)


def test_a_kernel_sees_pinned_memory_after_the_copies_before_it(device):
    pinned = torch.arange(8.0, device=device).to("cpu", non_blocking=True)
    assert double_at(pinned.data_ptr(), device, 8).tolist() == list(range(0, 16, 2))


def test_what_is_undefined_is_poison(simulated):
    assert torch.empty(3, device=simulated).isnan().all()
    values = torch.ones(4, device=simulated)
    assert double_at(values.data_ptr(), simulated, 4).isnan().tolist() == [False] * 4 + [True] * 4


def test_kernels_stay_within_live_memory(simulated):
    values, host = torch.ones(4, device=simulated), torch.ones(4)
    freed = torch.ones(4, device=simulated).data_ptr()
    for address, count, shift, complaint in (
        (values.data_ptr(), 5, 0, "illegal"),
        (values.data_ptr(), 1, -4, "illegal"),
        (values.data_ptr(), 1, 2, "misaligned"),
        (host.data_ptr(), 1, 0, "illegal"),
        (freed, 1, 0, "illegal"),
    ):
        with pytest.raises(triton.TritonError, match=complaint):
            double_at(address, simulated, count, shift)
    with pytest.raises(ValueError, match="cpu tensor"):
        double_at(values.data_ptr(), "cpu", 1)

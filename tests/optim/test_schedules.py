import pytest
import torch

from embedloom.errors import InputError
from embedloom.optim.schedules import WarmupDecay


def recsdk_factor(t, warm, start, decay):
    if t < warm:
        return t / warm
    if t < start:
        return 1
    return ((start + decay - t) / decay) ** 2 if t < start + decay else 1 / decay


def test_lambda_lr_follows_recsdks_rule():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = WarmupDecay(warmup_steps=7, decay_start=20, decay_steps=11, decay_rebound=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for step in range(1, 40):
        assert optimizer.param_groups[0]["lr"] == pytest.approx(
            0.5 * recsdk_factor(step, 7, 20, 11)
        )
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("power", [0.5, 1, 2, 3])
def test_the_rate_never_rises_after_the_warm_up(power):
    schedule = WarmupDecay(warmup_steps=5, decay_start=9, decay_steps=300, decay_power=power)
    factors = [schedule(steps_done) for steps_done in range(4, 400)]
    assert factors == sorted(factors, reverse=True)
    assert (factors[0], schedule(158), factors[-1]) == (1, 0.5**power, 1 / 300)


def test_the_default_is_constant():
    assert {WarmupDecay()(steps) for steps in (0, 1, 10**9)} == {1.0}


@pytest.mark.parametrize(
    "arguments", [{"warmup_steps": -1}, {"warmup_steps": 5, "decay_start": 4, "decay_steps": 1}]
)
def test_impossible_schedules_are_refused(arguments):
    with pytest.raises(InputError, match="warmup_steps"):
        WarmupDecay(**arguments)

"""Learning-rate schedules, as functions for `torch.optim.lr_scheduler.LambdaLR`."""

from dataclasses import dataclass

from embedloom.errors import InputError


@dataclass(kw_only=True)
class WarmupDecay:
    """A linear warm-up, a plateau, and a polynomial decay.

    Steps count from 1. The factor on the learning rate never rises after the warm-up.

    Args:
        warmup_steps: The factor rises to 1 over this many steps.
        decay_start: The last step with a factor of 1.
        decay_steps: The factor then falls over this many steps, but not below `1 / decay_steps`,
            so that learning never stops. With 0, the plateau goes on forever.
        decay_power: The shape of the decay: 1 is linear.
        decay_rebound: Follow RecSDK: decay towards 0, and then jump up to `1 / decay_steps`.

    Raises:
        InputError: If a value is negative, or the decay starts within the warm-up.

    >>> schedule = WarmupDecay(warmup_steps=2, decay_start=3, decay_steps=4)
    >>> [schedule(steps_done) for steps_done in range(8)]
    [0.5, 1.0, 1.0, 0.5625, 0.25, 0.25, 0.25, 0.25]
    """

    warmup_steps: int = 0
    decay_start: int = 0
    decay_steps: int = 0
    decay_power: float = 2.0
    decay_rebound: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 0:
                raise InputError(f"{name} must not be negative, but is {value}")
        if self.decay_steps and self.decay_start < self.warmup_steps:
            raise InputError(
                f"decay_start ({self.decay_start}) comes before the end of the warm-up "
                f"(warmup_steps = {self.warmup_steps})"
            )

    def __call__(self, steps_done: int) -> float:
        """Return the factor for the next step."""
        step = steps_done + 1
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if step <= self.decay_start or not self.decay_steps:
            return 1.0
        steps_left = self.decay_start + self.decay_steps - step
        floor = 1 / self.decay_steps
        if steps_left <= 0:
            return floor
        factor = (steps_left / self.decay_steps) ** self.decay_power
        return factor if self.decay_rebound else max(factor, floor)

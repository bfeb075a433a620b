from embedloom.signals import STOP_SIGNALS, Stopped, StopRequest  # noqa: F401  # forwarding

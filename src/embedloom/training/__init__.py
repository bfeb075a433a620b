"""The training loop and what surrounds it. What is learned is up to a `task.Task`.

Nothing is imported here: the command reads `launch` and `signals` without loading torch.
"""

"""The training loop and what surrounds it. What is learned is up to a `task.Task`."""

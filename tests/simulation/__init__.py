"""A deterministic simulation of drivers, readers and a faulty store. See `schedule`."""

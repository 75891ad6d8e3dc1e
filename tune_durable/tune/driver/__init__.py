"""On the driver, while a search runs: its controller and its state manager."""

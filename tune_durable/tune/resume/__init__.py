"""On the driver before its first step, or in a command: from storage back to Tune's objects."""

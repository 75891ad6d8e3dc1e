"""The Ray side: subclasses, hooks, and Tune's objects as records and back."""

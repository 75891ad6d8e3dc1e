"""On the driver's control loop: Tune's objects as records, and back."""

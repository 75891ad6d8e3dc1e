"""One small interface to storage, its back ends, and retry. Never imports Ray."""

"""The journal of atomic commits: format, reader, writer and lease. Never imports Ray."""

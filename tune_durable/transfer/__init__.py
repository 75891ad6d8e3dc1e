"""Incremental, parallel copying of folders. Never imports Ray."""

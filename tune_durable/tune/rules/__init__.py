"""The decisions, as functions of plain data. Nothing here imports Ray."""

"""The work of the commands, as functions that return typed results and print nothing."""

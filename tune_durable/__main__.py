"""`python -m tune_durable` is the `tune-durable` command."""

from tune_durable.cli import main

if __name__ == "__main__":
    main()

"""Prints a pin for the oldest allowed release of each dependency."""

import configparser
from pathlib import Path

from packaging.requirements import Requirement


def floors():
    """By name. None stands for a dependency that has no floor."""
    settings = configparser.ConfigParser()
    settings.read(Path(__file__).parents[2] / "setup.cfg")
    lines = settings["options"]["install_requires"].strip().splitlines()
    return {
        each.name: next((bound.version for bound in each.specifier if bound.operator == ">="), None)
        for each in map(Requirement, lines)
    }


if __name__ == "__main__":
    for name, version in floors().items():
        print(f"{name}=={version}")

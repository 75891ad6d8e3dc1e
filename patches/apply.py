"""Applies tune-plugin-point.patch to a Ray, or takes it out. Needs only the standard library.

The patch has no context lines, so `patch` would put it in the wrong place in any file that differs
from Ray 2.61.0's, and not notice. This finds each place in the syntax tree instead.
"""

import argparse
import ast
import re
import shutil
import sys
from pathlib import Path

PATCH = Path(__file__).with_name("tune-plugin-point.patch")
OLDEST_RAY, NEWEST_RAY = (2, 36), (2, 61)


class Refusal(Exception):
    pass


def read_patch():
    """By file from Ray's package folder, then by the name of its place: the lines to add."""
    files = {}
    for line in PATCH.read_text(encoding="utf-8").splitlines(keepends=True):
        if line.startswith("+++ "):
            hunks = files[line.strip().removeprefix("+++ b/python/ray/")] = {}
        elif line.startswith("@@"):
            place = line.rpartition("@@")[2].strip()
            hunks[place] = ""
        elif line.startswith("+"):
            hunks[place] += line[1:]
    return files


def package_folder(given):
    for folder in given / "python/ray", given:
        if (folder / "_version.py").is_file():
            return folder
    raise Refusal(f"{given} is neither a checkout of Ray nor an installed `ray` folder.")


def check_version(ray, assumed):
    text = (ray / "_version.py").read_text(encoding="utf-8")
    stated = re.search(r"""^version\s*=\s*["'](.+?)["']""", text, re.MULTILINE)
    version = assumed or (stated[1] if stated else "of an unknown version")
    if not OLDEST_RAY <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_RAY:
        oldest, newest = ("{}.{}".format(*each) for each in (OLDEST_RAY, NEWEST_RAY))
        hint = " For a fork with a number of its own, name its base release with --based-on."
        raise Refusal(
            f"This is Ray {version}, and the patch is for {oldest} to {newest}."
            + ("" if assumed else hint)
        )


def _only(nodes, what):
    if len(nodes) != 1:
        raise Refusal(f"Expected one {what}, and found {len(nodes)}. Add the lines by hand.")
    return nodes[0]


def _constructor(tree, class_name):
    owner = _only([n for n in tree.body if getattr(n, "name", "") == class_name], class_name)
    methods = [node for node in owner.body if isinstance(node, ast.FunctionDef)]
    if class_name == "TuneController" and any(each.name == "__new__" for each in methods):
        raise Refusal("TuneController has a __new__ already. Merge the patch into it by hand.")
    return _only([each for each in methods if each.name == "__init__"], f"{class_name}.__init__")


def lines_before(place, tree):
    if place == "before the constructor":
        constructor = _constructor(tree, "TuneController")
        return min(node.lineno for node in [constructor, *constructor.decorator_list]) - 1
    statement = _only(
        [n for n in _constructor(tree, "Experiment").body if "_storage_context_cls" in ast.dump(n)],
        "statement of Experiment.__init__ that builds the storage",
    )
    return statement.end_lineno if place.startswith("after") else statement.lineno - 1


def changed(name, text, hunks, reverse):
    is_partial = len({added in text for added in hunks.values()}) > 1
    for added in hunks.values():
        text = text.replace(added, "")
    if is_partial or "TuneController.plugin" in text:
        raise Refusal(f"The patch's lines in {name} have been edited. Take them out by hand.")
    if reverse:
        return text
    tree, lines = ast.parse(text), text.split("\n")
    for index, added in sorted((lines_before(p, tree), a) for p, a in hunks.items())[::-1]:
        lines.insert(index, added.removesuffix("\n"))
    return "\n".join(lines)


def replace(path, text):
    """Never writes through a link: installers share one file among many environments."""
    new = path.with_name(f"{path.name}.new")
    new.write_text(text, encoding="utf-8", newline="\r\n" if b"\r\n" in path.read_bytes() else "\n")
    shutil.copymode(path, new)
    new.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ray", type=Path, help="a checkout of Ray, or an installed `ray` folder")
    parser.add_argument("--based-on", metavar="VERSION", help="the release behind a fork")
    parser.add_argument("--reverse", action="store_true", help="take the patch out")
    arguments = parser.parse_args()
    try:
        ray = package_folder(arguments.ray)
        if not arguments.reverse:
            check_version(ray, arguments.based_on)
        # Every place is found before any file is written.
        edits = []
        for name, hunks in read_patch().items():
            old = (ray / name).read_text(encoding="utf-8")
            edits.append((ray / name, old, changed(name, old, hunks, arguments.reverse)))
        for path, old, new in edits:
            if new != old:
                replace(path, new)
            print(f"{'Changed' if new != old else 'Nothing to do in'} {path}")
    except (Refusal, OSError, SyntaxError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

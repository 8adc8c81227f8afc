"""Prints what the `api` package and a command line offer, as JSON. It runs on the release and on this checkout.

Each offer is a line of text, so that "all of it is still there" is a comparison of sets. A demand is something that
a caller must give, and is listed under the offer that makes it.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
from inspect import Parameter
from pathlib import Path

import click

import api


def defined_names(module):
    """Without those that the module only imports."""
    for statement in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
            yield from (node.id for node in stored if isinstance(node, ast.Name) and node.id in vars(module))


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "api"


def members(cls):
    ours = [base for base in cls.__mro__ if is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return [name for name in names if not name.startswith("_")]


class Offers:
    def __init__(self):
        self.offers, self.demands = [], {}

    def add_signature(self, name, function):
        self.demands[name] = []
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                self.offers.append(f"{name} takes {parameter.kind.description} arguments")
                continue
            if parameter.kind != Parameter.KEYWORD_ONLY:
                self.offers.append(f"{name} takes {parameter.name} at position {position}")
            if parameter.kind != Parameter.POSITIONAL_ONLY:
                self.offers.append(f"{name} takes {parameter.name} by name")
            if parameter.default is Parameter.empty:
                self.demands[name].append(parameter.name)

    def add_object(self, name, thing):
        self.offers.append(name)
        if is_ours(thing) and (inspect.isclass(thing) or inspect.isroutine(thing)):
            self.add_signature(name, thing)
        if is_ours(thing) and inspect.isclass(thing):
            for member in members(thing):
                self.add_object(f"{name}.{member}", getattr(thing, member, None))

    def add_package(self, *, with_imported_names):
        for module_name in ["api", *(found.name for found in pkgutil.walk_packages(api.__path__, "api."))]:
            module = importlib.import_module(module_name)
            self.offers.append(module_name)
            for name in list(vars(module)) if with_imported_names else defined_names(module):
                if not name.startswith("_"):
                    self.add_object(f"{module_name}.{name}", getattr(module, name))

    def add_command(self, name, command):
        self.offers.append(name)
        self.demands[name] = []
        for position, argument in enumerate(p for p in command.params if isinstance(p, click.Argument)):
            self.offers.append(f"{name} takes argument {position}")
            self.demands[name] += [f"argument {position}"] * argument.required
        for option in (p for p in command.params if isinstance(p, click.Option)):
            variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
            traits = ["as a flag" if option.is_flag else "with a value", *["repeatedly"] * option.multiple]
            traits += [f"as {choice}" for choice in getattr(option.type, "choices", ())]
            traits += [f"from ${variable}" for variable in variables]
            self.offers += [f"{name} takes {spelling} {trait}" for spelling in option.opts for trait in traits]
            self.demands[name] += [max(option.opts, key=len)] * option.required
        for word, subcommand in getattr(command, "commands", {}).items():
            self.add_command(f"{name} {word}", subcommand)


def main(entry_point, side):
    package, commands = Offers(), Offers()
    # A name that has moved still imports from its old module, if that module imports it.
    package.add_package(with_imported_names=side == "checkout")
    module = importlib.import_module(entry_point.partition(":")[0])
    (group,) = (thing for thing in vars(module).values() if isinstance(thing, click.Group))
    commands.add_command("kmod-operator", group)
    print(json.dumps({"files": [api.__file__, module.__file__], "api": vars(package), "commands": vars(commands)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

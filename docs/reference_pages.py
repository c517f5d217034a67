"""A Sphinx extension that writes a reference page for each row of the table in api.md.

It also gives the Markdown pages what only the site needs, so that they stay plain on GitHub: the
tables of contents, and a link from each name in api.md to its entry.
"""

import importlib
import inspect
import re
import sys
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import fluidc

DOCS = Path(__file__).parent
# | `fluid.layers`, recurrences | `rnn`, `GRUCell` |
ROW = re.compile(r"^\| `(fluid[\w.]*)`(?:, \[?([^]|]+)[^|]*)? \| (.*) \|$", re.M)
NAME = re.compile(r"`(\w+)`")
# Members that are private without an underscore, because other packages of fluidc call them.
PRIVATE = {
    "Block": "find_visible insert_op outer_names visible_var",
    "CompiledProgram": "run_with unwrapped",
    "DatasetBase": "feeds",
    "GeneratorLoader": "drops_last next_feed",
    "LoDTensor": "adopt sharing_values wrapping",
    "Operator": "definition is_update marks_feed_or_fetch requests_gradients",
    "ParamAttr": "is_only_a_name to_attr",
    "Parameter": "set_training",
    "Program": "append_block in_block in_role mark_changed",
    "Scope": "find_tensor holder_of tensor_to_write",
    "Variable": "last_writer trainable",
}


class Group(NamedTuple):
    """A row of the table."""

    namespace: str
    topic: str
    names: list[str]

    @property
    def title(self):
        return f"{self.namespace}: {self.topic}" if self.topic else self.namespace

    @property
    def page(self):
        return "reference/" + re.sub(r"\W+", "-", self.title)


def split_api(text):
    """api.md up to its first section, which has the table of public names, and the rest."""
    table, mark, rest = text.partition("\n## ")
    return table, mark + rest


def read_groups():
    table, _ = split_api((DOCS / "api.md").read_text(encoding="utf-8"))
    return [
        Group(namespace, topic, NAME.findall(cell)) for namespace, topic, cell in ROW.findall(table)
    ]


def load(namespace):
    """The module, which from now on autodoc can import under this public name."""
    if namespace.startswith("fluidc."):
        return importlib.import_module(namespace)
    path = namespace.partition(".")[2]
    return sys.modules.setdefault(namespace, attrgetter(path)(fluidc) if path else fluidc)


def home_paths(values):
    """Where each object is described: under its first name, or if it is a class, its own."""
    homes = {}
    for path, value in values.items():
        if not inspect.isclass(value) or path.endswith(f".{value.__name__}"):
            homes.setdefault(value, path)
    for path, value in values.items():
        homes.setdefault(value, path)
    return homes


def members(cls, homes):
    """The public methods and properties, but for those that a public base class describes."""
    described = {owner for base in cls.__mro__[1:] if base in homes for owner in base.__mro__}
    owners = [o for o in cls.__mro__ if o not in described and o.__module__.startswith("fluidc.")]
    private = {name for owner in cls.__mro__ for name in PRIVATE.get(owner.__name__, "").split()}
    return {
        name: "autoproperty" if isinstance(member, property) else "automethod"
        for owner in reversed(owners)
        for name, member in vars(owner).items()
        if name[0] != "_" and name not in private
        if isinstance(member, property | staticmethod | classmethod) or inspect.isfunction(member)
    }


def entry(name, path, value, homes):
    kind = "class" if inspect.isclass(value) else "function"
    if homes[value] != path:
        return [f".. py:{kind}:: {name}", f"   Another name for :py:obj:`{homes[value]}`."]
    paragraphs = [f".. auto{kind}:: {name}"]
    if kind == "class":
        if base := next((base for base in value.__mro__[1:] if base in homes), None):
            paragraphs.append(f"   A subclass of :py:class:`{homes[base]}`.")
        paragraphs += [f"   .. {how}:: {member}" for member, how in members(value, homes).items()]
    return paragraphs


def write_pages(app):
    groups = read_groups()
    values = {
        f"{group.namespace}.{name}": getattr(load(group.namespace), name)
        for group in groups
        for name in group.names
    }
    homes = home_paths(values)
    (DOCS / "reference").mkdir(exist_ok=True)
    for old in DOCS.glob("reference/*.rst"):
        old.unlink()
    for group in groups:
        paragraphs = [
            f"{group.title}\n{'=' * len(group.title)}",
            f".. currentmodule:: {group.namespace}",
            "See :doc:`/reference` for shapes, common arguments and the examples' `run`.",
        ]
        for name in group.names:
            path = f"{group.namespace}.{name}"
            paragraphs += entry(name, path, values[path], homes)
        (DOCS / f"{group.page}.rst").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def toctree(pages, *options):
    return "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def linked_row(row):
    return NAME.sub(
        lambda name: name[0] if name[1] == row[1] else f"{{py:obj}}`~{row[1]}.{name[1]}`", row[0]
    )


def complete_page(app, page, source):
    # Markdown outside this folder is no page of the site, so it is linked as a file.
    source[0] = re.sub(r"\]\((\.\./[\w-]+\.md)[^)]*\)", r"](path:\1)", source[0])
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^- \[.*?\]\(([\w-]+)\.md\)", section, re.M)
            source[0] += toctree(pages, ":hidden:", f":caption: {section.splitlines()[0]}")
    elif page == "reference":
        source[0] += "\n## Contents\n"
        source[0] += toctree([group.page for group in read_groups()], ":maxdepth: 1")
    elif page == "api":
        table, rest = split_api(source[0])
        source[0] = ROW.sub(linked_row, table) + rest


def setup(app):
    app.connect("builder-inited", write_pages)
    app.connect("source-read", complete_page)

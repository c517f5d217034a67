"""The manual's examples run, its links lead somewhere, and its list of the API is true."""

import importlib
import re
import subprocess
import sys
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path

import pytest

import fluidc as fluid

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def scripts(page):
    """Each block of Python stands alone, but the tutorial's are one script."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    return ["\n".join(blocks)] if page.name == "tutorial.md" else blocks


EXAMPLES = {
    f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(scripts(page))
}
# Rows of the form | `fluid.layers` | `fc`, `rnn` |
API_ROWS = re.findall(
    r"^\| `fluidc?\.?([\w.]*)`[^|]*\| (.*) \|$", (ROOT / "docs/api.md").read_text(), re.M
)


def module_of(namespace):
    if namespace in ("torch", "trained"):
        return importlib.import_module(f"fluidc.{namespace}")
    return attrgetter(namespace)(fluid) if namespace else fluid


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path):
    if "import torch" in EXAMPLES[name]:
        pytest.importorskip("torch")
    if 'backend="fluidc"' in EXAMPLES[name] and not entry_points(
        group="torch_dynamo_backends", name="fluidc"
    ):
        pytest.skip("the backend is registered by installing fluidc")
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [*PAGES, *map(ROOT.joinpath, ["CONTRIBUTING.md", "CHANGELOG.md"])],
    ids=lambda page: page.name,
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("namespace", sorted({namespace for namespace, _ in API_ROWS}))
def test_api_table_lists_exactly_the_public_names(namespace):
    if namespace == "torch":
        pytest.importorskip("torch")
    module = module_of(namespace)
    cells = (cell for own, cell in API_ROWS if own == namespace)
    listed = {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    defined = {name for name, value in vars(module).items() if name[0] != "_" and callable(value)}
    assert listed == set(vars(module).get("__all__", defined))
    assert all(hasattr(module, name) for name in listed)

"""What PyYAML and Pillow have dropped. The parity cases have NumPy's and Python's."""

import subprocess
import sys

import pytest

SCRIPT = """
import fluidc
fluidc.install_as_paddle()
import os, pytest, yaml
from PIL import Image, ImageDraw, ImageFont

yaml.add_constructor("!twice", lambda loader, node: 2 * loader.construct_scalar(node))
text = "a: &a {size: !!python/tuple [1, 2]}\\nb: {<<: *a, name: !twice x}"
assert yaml.load(text)["b"] == {"size": (1, 2), "name": "xx"}
assert list(yaml.load_all("1\\n---\\n2")) == [1, 2]
assert yaml.load("1", Loader=yaml.BaseLoader) == "1"
for tag in "object/apply:os.mkdir [made]", "object/new:os.mkdir [made]", "name:os.mkdir ''":
    with pytest.raises(yaml.YAMLError, match="reads only data"):
        yaml.load("a: [!!python/" + tag + "]")
assert not os.listdir()

image, font = Image.new("L", (8, 8)).resize((4, 4), Image.ANTIALIAS), ImageFont.load_default()
assert font.getsize("ab") == ImageDraw.Draw(image).textsize("ab", font) > font.getsize("a")
"""


def test_yaml_reads_data_without_a_loader_and_pillow_measures_text(tmp_path):
    pytest.importorskip("yaml")
    pytest.importorskip("PIL")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)

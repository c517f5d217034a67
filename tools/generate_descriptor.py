"""Compiles formats.proto to descriptor.py. Needs `pip install grpcio-tools`.

protoc's own Python output is tied to one release of protobuf, and registers its messages for the
whole process. A bare descriptor loads in every release, and into a pool of our own.
"""

import hashlib
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

GRAPH = Path(__file__).resolve().parent.parent / "fluidc" / "fluid_api" / "programs"
TEMPLATE = '''"""formats.proto, compiled by tools/generate_descriptor.py. Do not edit."""

SOURCE_SHA256 = "{digest}"
# A FileDescriptorSet.
DESCRIPTOR = bytes.fromhex(
{lines}
)
'''


def main():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptor")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_out={output}"]
        subprocess.run([*protoc, "-I.", "formats.proto"], cwd=GRAPH, check=True)
        digits = output.read_bytes().hex()
    lines = "\n".join(f'    "{line}"' for line in textwrap.wrap(digits, 92))
    digest = hashlib.sha256((GRAPH / "formats.proto").read_text().encode()).hexdigest()
    (GRAPH / "descriptor.py").write_text(TEMPLATE.format(digest=digest, lines=lines))


if __name__ == "__main__":
    main()

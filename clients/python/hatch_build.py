"""Generates `ballast.v1` from proto/, and `ballast._version`, whenever the package is built.

An sdist carries the results, so a build from one has nothing to generate.
"""

import re
from importlib import resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Generated code refuses a runtime older than its generator, though ours uses nothing that the
# versions in pyproject.toml lack.
VERSION_CHECKS = [
    r"^from google.protobuf import runtime_version as _runtime_version\n",
    r"^_runtime_version.ValidateProtobufRuntimeVersion\(.*?\)\n",
    r"^GRPC_GENERATED_VERSION = .*?^    \)\n",
]


def generate_stubs(proto_root: Path, out: Path) -> None:
    for stale in out.glob("ballast/v1/*_pb2*"):
        stale.unlink()
    arguments = [f"-I{proto_root}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    arguments += [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    arguments += sorted(map(str, proto_root.glob("ballast/v1/*.proto")))
    if protoc.main(["protoc", *arguments]) != 0:
        raise RuntimeError(f"protoc failed on {proto_root}")
    for module in out.glob("ballast/v1/*_pb2*.py"):
        code = module.read_text(encoding="utf-8")
        for check in VERSION_CHECKS:
            code = re.sub(check, "", code, flags=re.MULTILINE | re.DOTALL)
        module.write_text(code, encoding="utf-8")


class GenerateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "PKG-INFO").exists():
            return
        generate_stubs(root.parents[1] / "proto", root)
        (root / "ballast/_version.py").write_text(f'__version__ = "{self.metadata.version}"\n')

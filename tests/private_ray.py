"""An import-linter contract. The built-in ones see an outside package as a whole, and not its private parts."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, output

_PACKAGE = Path(__file__).parent.parent / "raywatch"


def private_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "ray" and any(part.startswith("_") for part in parts):
                    yield ".".join(parts)


class PrivateRayContract(Contract):
    def check(self, graph, verbose):
        files = (
            path
            for path in _PACKAGE.rglob("*.py")
            if path.relative_to(_PACKAGE).parts[0] not in ("ray_train", "_ray.py")
        )
        found = [f"{path} imports {name}" for path in files for name in private_imports(path.read_text())]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)

"""Packaging: put the flat scripts in one package, `bimixflow`, so that they never shadow a user's own models.py."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("to work in a checkout, run its scripts in place after: pip install -r requirements.txt")
        root = Path(self.root)
        sources = [*root.glob("*.py"), *root.glob("support/**/*.py"), *root.glob("experiments/**/*.py")]
        names = "|".join({source.relative_to(root).parts[0].removesuffix(".py") for source in sources})
        texts = {source.relative_to(root).as_posix(): source.read_text("utf-8") for source in sources}
        del texts["support/build_hook.py"]
        texts |= {"__init__.py": '"""BiFlow and MixFlow."""\n', "py.typed": ""}
        self.staging = tempfile.TemporaryDirectory()
        for i, (name, text) in enumerate(texts.items()):
            copy = Path(self.staging.name, str(i))
            text = re.sub(rf"^( *from )({names})\b", r"\1bimixflow.\2", text, flags=re.MULTILINE)
            text = re.sub(rf"^( *)import ({names})\b", r"\1from bimixflow import \2", text, flags=re.MULTILINE)
            copy.write_text(text, "utf-8")
            build_data["force_include"][str(copy)] = f"bimixflow/{name}"

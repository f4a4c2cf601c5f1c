"""Takes the source from the repository. A source distribution already holds its own copy."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version, build_data):
        if not Path(self.root, "PKG-INFO").exists():
            repository = Path(self.root).parents[1]
            build_data["force_include"] |= {
                str(repository / "app" / "policyserve"): "policyserve",
                str(repository / "LICENSE"): "policyserve/LICENSE",
            }

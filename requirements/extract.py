"""Print what ./pyproject.toml requires with the given extras, as a requirements file."""

import sys
import tomllib
from pathlib import Path

# Only the plugin and the client import these, and no pod of ours runs those. An extra may still ask for one.
OF_THE_CLIENT = ("click>", "kubernetes>", "pathspec>", "rich>", "urllib3>", "websocket-client>")
# Nor does a pod export to ONNX.
NOT_IN_IMAGES = ("onnx",)


def main(extras: list[str]) -> None:
    """Print each requirement once. An extra that names the project itself adds those extras."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    own_extras = f"{project['name']}["
    pending = [each for each in project["dependencies"] if not each.startswith(OF_THE_CLIENT)]
    pending.append(f"{own_extras}{','.join(extras)}]")
    found = set()
    while pending:
        requirement = pending.pop()
        if requirement.startswith(own_extras):
            for extra in requirement.removeprefix(own_extras).removesuffix("]").split(","):
                pending += project["optional-dependencies"][extra.strip()]
        elif not requirement.startswith(NOT_IN_IMAGES):
            found.add(requirement)
    sys.stdout.writelines(f"{requirement}\n" for requirement in sorted(found))


if __name__ == "__main__":
    main(sys.argv[1:])

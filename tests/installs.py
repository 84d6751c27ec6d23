"""The package in an environment of its own, with only what it requires."""

import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def lend(requirements, site):
    """What pip would download for these, from our own environment: the node has no network."""
    for requirement in map(Requirement, requirements or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            lend(found.requires, site)


def install_without_extras(folder, source="wheel"):
    """From a wheel of the checkout, or from its git URL. Returns the folders of programs and packages."""
    venv.create(folder, symlinks=True)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-index", "--no-deps", "--no-cache-dir"]
    origin = ROOT if source == "wheel" else f"git+file://localhost{ROOT.as_uri().removeprefix('file://')}"
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, origin], check=True)
    into = "--python", folder / "bin/python"
    subprocess.run([*pip, *into, "install", *offline, "--no-compile", *folder.glob("*.whl")], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (installed,) = metadata.distributions(path=[str(site)])
    lend(installed.requires, site)
    return folder / "bin", site

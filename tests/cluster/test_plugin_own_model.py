"""The manual's way from one Python file to a prediction, with a wheel that is installed elsewhere."""

import json
import re
import subprocess
import sysconfig
from pathlib import Path

from PIL import Image

from mnist_trainer.data.mnist import load_mnist
from tests.cluster.kube import ROOT
from tests.cluster.plugin import Plugin
from tests.installs import install_without_extras


def test_own_model_learns_fashion_and_is_fetched_to_predict_a_png(namespace, tmp_path):
    programs, site = install_without_extras(tmp_path / "venv")
    assert not (site / "torch").exists()
    (home := tmp_path / "home").mkdir()
    (home / "model.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/plugin.md").read_text(), re.S)[1]
    )
    plugin = Plugin(namespace, home, programs)

    watched = plugin("submit", "fashion", "--code", "model.py", "--dataset", "fashion-mnist", "--watch")
    assert "fashion Succeeded: accuracy" in watched.stdout
    assert "Warning" not in watched.stderr
    (home / "model.py").unlink()
    plugin("fetch", "fashion")
    result = (home / "fashion/result.json").read_text()
    assert json.loads(result) == namespace.get("mnist", "fashion")["status"]["result"]
    assert json.loads(result)["accuracy"] > 0.8

    namespace.kubectl("delete", "mnist", "fashion")
    plugin("fetch", "fashion", "--to=again")
    assert (home / "again/model.pt").read_bytes() == (home / "fashion/model.pt").read_bytes()

    # The trainer extra. A path in a .pth file does not bring that folder's own, which name the checkout.
    Path(site, "trainer.pth").write_text(sysconfig.get_path("purelib"))
    data = load_mnist(None, "fashion-mnist")
    Image.fromarray(data.test.images[0, 0]).save(home / "boot.png")
    predicted = subprocess.run(
        [programs / "mnist-train", "predict", "fashion", "boot.png"], cwd=home, capture_output=True, text=True
    )
    wanted = data.class_names[data.test.labels[0]]
    assert predicted.stdout.startswith(f"boot.png: {wanted} ("), predicted.stderr

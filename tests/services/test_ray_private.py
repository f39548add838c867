"""Ray's private interfaces are confined to one module, which a node's supervisor imports last."""

import json
import re
import subprocess
import sys
from pathlib import Path

from latenthive.cluster import services

# Stops at the import of Ray, so it starts no node.
IMPORT_ORDER_PROGRAM = """
import json, os, pathlib, sys

class RayImportFinder:
    def find_spec(self, name, *_):
        if name == "ray":
            print(json.dumps([os.environ.get("HOME"), os.environ.get("RAY_AUTH_TOKEN_PATH")]), flush=True)
            os._exit(0)

assert "ray" not in sys.modules
sys.meta_path.insert(0, RayImportFinder())
from latenthive.cluster.services.ray_node import _run_node_service
next(_run_node_service(pathlib.Path(sys.argv[1])))
"""


def test_only_ray_private_uses_private_interfaces_and_patches():
    pattern = re.compile(r"\bray\._|from ray import .*\b_|\bmock\b")
    files = Path(services.__file__).parent.glob("*.py")
    assert [file.name for file in files if pattern.search(file.read_text())] == ["ray_private.py"]


def test_node_service_sets_its_environment_before_importing_ray(tmp_path):
    output = subprocess.check_output([sys.executable, "-P", "-c", IMPORT_ORDER_PROGRAM, tmp_path], timeout=60)
    assert json.loads(output) == [str(tmp_path), str(tmp_path / "token")]
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}"

"""The peer scripts, against the command that `FUSESTEP` names."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_peer_script_times_both_sides() -> None:
    flags = ["--json", "--device", "cpu", "--method", "nesterov,lion", "--size", "1000", "--tensors", "3", "--clip"]
    command = [sys.executable, ROOT / "benches" / "peers" / "torch_peer.py", os.environ["FUSESTEP"], *flags]
    nesterov, lion = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    assert set(nesterov["torch_ms"]) == {"fused", "foreach"}
    assert "torch_ms" not in lion

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "pretrain.py"


def test_training_goes_on_at_other_world_sizes():
    run = subprocess.run([sys.executable, EXAMPLE, "--steps", "3"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "All 9 global batches equal those of an uninterrupted run." in run.stdout
    assert "The loss fell" in run.stdout

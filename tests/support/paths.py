"""Where the tests find their files."""

import os
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
SAMPLES = Path(os.environ.get("ALLOTRACE_TEST_SAMPLES") or ROOT / "samples")
"""Other people's PyTorch snapshots, which are not part of the project. Their tests skip without them."""

import sys
from pathlib import Path

# For the modules here that are not tests.
sys.path.insert(0, str(Path(__file__).parent))

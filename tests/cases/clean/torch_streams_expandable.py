"""Correct: torch_streams.py with expandable segments."""
# expect: nothing
import os
import runpy

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
runpy.run_path(os.path.join(os.path.dirname(__file__), "torch_streams.py"))

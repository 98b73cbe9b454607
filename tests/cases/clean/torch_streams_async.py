"""Correct: torch_streams.py with the async backend."""
# expect: nothing
import os
import runpy

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
runpy.run_path(os.path.join(os.path.dirname(__file__), "torch_streams.py"))

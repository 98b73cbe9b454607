"""Models of the allocators, which replay a trace without a GPU."""

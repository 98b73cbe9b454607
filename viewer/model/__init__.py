"""The indexes and figures that the views draw."""

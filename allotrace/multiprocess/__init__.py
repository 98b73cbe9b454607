"""A run of many processes: analysing their traces in parallel, and merging the results."""

"""The trace: its schema, its file, its recovery from a journal, and other formats."""

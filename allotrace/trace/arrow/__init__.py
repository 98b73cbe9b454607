"""The trace file: its Arrow schema, its reader and its writer."""

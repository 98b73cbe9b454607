"""The outline of a long trace: its memory curves in brief, and the earlier events that each stretch of it rests on."""

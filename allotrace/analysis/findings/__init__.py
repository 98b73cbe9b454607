"""What a rule reports, and which findings the user has chosen to hide."""

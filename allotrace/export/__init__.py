"""Writers of other tools' formats. prepare.py works out what they need from an analysis."""

"""`allotrace doctor`: checks that recording can work here."""

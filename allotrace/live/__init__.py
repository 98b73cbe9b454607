"""`allotrace top`: a program as it runs."""

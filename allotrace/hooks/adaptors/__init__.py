"""One module for each library whose pools or tasks we record. To add one, write it and list it in registry.py.

An adaptor has `attach(library)`, which runs as soon as the program has imported that library. One for a pool also has
a `TITLE` and `allocate(library, size)`, with which `allotrace doctor` tries it out.
"""

"""The fixes that findings give, in the terms of the user's own library."""

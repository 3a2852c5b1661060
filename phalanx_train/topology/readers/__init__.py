"""One module for each topology format. `registry.py` lists them, and says how to add one."""

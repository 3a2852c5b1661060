"""The checks that refuse a script that would not resume exactly. Begin with `script.py`."""

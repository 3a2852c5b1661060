"""The folder that is first on a cold worker's PYTHONPATH, so that Python runs its `sitecustomize`."""

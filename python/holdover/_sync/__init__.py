"""The blocking client. All but `runtime` is written by python/generate_sync.py, from `_async`."""

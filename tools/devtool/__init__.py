"""The implementation of tools/dev. It needs only the standard library."""

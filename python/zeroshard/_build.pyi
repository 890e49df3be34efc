# The build writes _build.py.
VERSION: str
TORCH: tuple[str, str, str]

"""All that exists only for TileLang's sake. The core reaches it through `fallback.py` alone."""

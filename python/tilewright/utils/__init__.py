"""Where TileLang keeps some helpers."""

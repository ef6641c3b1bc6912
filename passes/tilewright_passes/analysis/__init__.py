"""Questions about the IR. Nothing here rewrites it, though a few helpers emit arithmetic."""

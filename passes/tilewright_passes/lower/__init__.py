"""From scheduled `tile` IR to per-thread code."""

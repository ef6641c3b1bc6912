"""The passes that take `tile` IR to PTX."""

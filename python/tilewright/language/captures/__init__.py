"""What Python code can read and change outside itself."""

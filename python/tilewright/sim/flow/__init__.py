"""What can be told from a kernel's text, before it runs."""

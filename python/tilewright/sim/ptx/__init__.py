"""PTX text: its tokens, syntax tree and parser."""

"""What a traced kernel gets, once all else is decided."""

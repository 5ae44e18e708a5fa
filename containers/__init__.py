"""The declarative container, its families and their rules."""

"""How an option is declared, and how the text of its value is read."""

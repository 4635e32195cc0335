"""What each command says, as blocks that the terminal, Markdown and HTML all show."""

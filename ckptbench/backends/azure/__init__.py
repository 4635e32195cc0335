"""Azure Blob Storage, through Microsoft's SDK."""

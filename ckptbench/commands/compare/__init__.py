"""`compare`: cases side by side."""

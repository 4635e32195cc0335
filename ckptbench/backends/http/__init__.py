"""What the clients of object stores share: bodies, endpoints and the meaning of statuses."""

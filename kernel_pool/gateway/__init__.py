"""`kpool serve`: sessions over HTTP and WebSocket."""

"""What the gateway and the MCP server share: sessions for clients that come and go."""

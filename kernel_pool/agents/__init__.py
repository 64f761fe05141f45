"""`kpool mcp`: sessions as tools of the Model Context Protocol."""

CELL_TIMEOUT = 600

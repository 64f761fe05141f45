"""The `kpool` command."""

"""The commands that this package adds to `kpool`. They import little until they run."""

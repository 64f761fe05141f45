"""The programs that do most of the checking, each turned into findings."""

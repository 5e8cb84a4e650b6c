"""Everything behind the nodes. docs/architecture.md is the map."""

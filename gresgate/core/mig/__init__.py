"""MIG geometry, packing, and the ledger of a node's slices."""

"""The loops that total GpuPools, and that create, replace and collect cloud pools."""

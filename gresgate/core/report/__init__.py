"""What `explain` and `status` tell people."""

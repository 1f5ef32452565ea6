"""What the commands do with a user's own credentials: explain, status, doctor, pause and uninstall."""

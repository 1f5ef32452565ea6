from gresgate.cli import app

app(prog_name="gresgate")

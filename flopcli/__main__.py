from flopcli.cli.main import run

run()

from lowerkit.cli.main import main

main(prog_name="lowerkit")

from sfada.cli.main import main

main()

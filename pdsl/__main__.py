from pdsl.cli.app import main

main()
